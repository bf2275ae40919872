/* Each function reduces its argument and sums a Taylor series by Horner's rule. */
#include "arith/wide.h"

#include <math.h>

#define LN_2 0x1.62e42fefa39efp-1
#define LN_2_REST 0x1.abc9e3b39803fp-56
#define PI_REST 0x1.1a62633145c07p-53

double iso_wide_exp(double x)
{
    if (x < -700)
        return 0;
    const double n = rint(x / LN_2), r = fma(-n, LN_2_REST, fma(-n, LN_2, x));
    double sum = 1;
    for (int k = 14; k > 0; k--)
        sum = 1 + sum * r / k;
    return ldexp(sum, (int)n);
}

double iso_wide_log(double x)
{
    int n;
    double m = frexp(x, &n);
    if (m < 0.75)
        m *= 2, n--;
    const double s = (m - 1) / (m + 1);
    double sum = 0;
    for (int k = 25; k > 0; k -= 2)
        sum = 1.0 / k + sum * (s * s);
    return fma(n, LN_2, 2 * s * sum);
}

double iso_wide_pow(double base, double power)
{
    return base == 0 ? power == 0 : iso_wide_exp(power * iso_wide_log(base));
}

void iso_wide_sincos(double x, double *sine, double *cosine)
{
    const double n = rint(x / (ISO_PI / 2)), r = fma(-n, PI_REST / 2, fma(-n, ISO_PI / 2, x));
    double s = 1, c = 1;
    for (int k = 16; k > 0; k -= 2) {
        s = 1 - s * (r * r / (k * (k + 1)));
        c = 1 - c * (r * r / (k * (k - 1)));
    }
    const double turns[] = {s * r, c, -s * r, -c};
    *sine = turns[(long long)n & 3];
    *cosine = turns[((long long)n + 1) & 3];
}

double iso_wide_cos(double x)
{
    double sine, cosine;
    iso_wide_sincos(x, &sine, &cosine);
    return cosine;
}
