/* Double-precision functions for tables and schedules, within about 1e-15, with the same bits everywhere. */
#ifndef ISO_ARITH_WIDE_H
#define ISO_ARITH_WIDE_H

#define ISO_PI 0x1.921fb54442d18p+1

double iso_wide_exp(double x);                                /* for x <= 709 */
double iso_wide_log(double x);                                /* for finite x > 0 */
double iso_wide_pow(double base, double power);               /* for base >= 0 */
void iso_wide_sincos(double x, double *sine, double *cosine); /* for |x| < 2^31 */
double iso_wide_cos(double x);

#endif
