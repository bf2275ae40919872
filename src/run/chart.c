#include "run/chart.h"

#include <inttypes.h>
#include <math.h>

#include "base/array.h"

enum { LEFT = 64, RIGHT = 24, TOP = 12, BOTTOM = 40, MOST_COLUMNS = 600, MOST_DOTS = 100, MOST_TICKS = 12 };

/* From values to pixels. */
typedef struct {
    double low, high, spacing;
    double start, end;
} axis;

static double place(const axis *scale, double value)
{
    return scale->start + (value - scale->low) / (scale->high - scale->low) * (scale->end - scale->start);
}

/* The least of 1, 2 or 5 times a power of ten that cuts `span` into at most `parts`. */
static double round_spacing(double span, int parts)
{
    const double least = span / parts, power = pow(10, floor(log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

static axis value_axis(const iso_chart *chart)
{
    double low = chart->from_zero ? 0 : INFINITY, high = -INFINITY;
    for (size_t s = 0; s < ISO_COUNT(chart->series) && chart->series[s].values; s++)
        for (int64_t i = 0; i < chart->steps; i++) {
            low = fmin(low, chart->series[s].values[i]);
            high = fmax(high, chart->series[s].values[i]);
        }
    if (high - low <= 1e-3 * fabs(high)) {
        const double margin = high ? 0.01 * fabs(high) : 1;
        low -= chart->from_zero ? 0 : margin;
        high += margin;
    }
    const double spacing = round_spacing(high - low, 6);
    return (axis){floor(low / spacing) * spacing, ceil(high / spacing - 1e-9) * spacing, spacing,
                  chart->height - BOTTOM, TOP};
}

static void print_axes(FILE *page, const axis *x, const axis *y)
{
    for (int i = 0; i < MOST_TICKS && y->low + (i - 0.5) * y->spacing < y->high; i++) {
        const double value = y->low + i * y->spacing, at = place(y, value);
        fprintf(page, "<path class=grid d=\"M%.0f %.1fH%.0f\"/>", x->start, at, x->end);
        fprintf(page, "<text x=%.0f y=%.1f text-anchor=end>%.5g</text>\n", x->start - 8, at + 4, value);
    }
    for (int i = 0; i < MOST_TICKS && i * x->spacing <= x->high; i++)
        fprintf(page, "<text x=%.1f y=%.0f text-anchor=middle>%.0f</text>\n", place(x, i * x->spacing),
                y->start + 18, i * x->spacing);
    fprintf(page, "<text x=%.0f y=%.0f text-anchor=middle>step</text>\n", (x->start + x->end) / 2,
            y->start + 36);
}

/* Each column of a long run keeps its lowest and highest point, so that no spike is lost. */
static void print_line(FILE *page, const iso_series *series, int64_t steps, const axis *x, const axis *y)
{
    const int64_t per_column = ISO_CEIL_DIV(steps, MOST_COLUMNS);
    const double *values = series->values;
    fprintf(page, "<polyline class=%s points=\"", series->style);
    for (int64_t first = 0; first < steps; first += per_column) {
        int64_t low = first, high = first;
        for (int64_t i = first; i < ISO_MIN(first + per_column, steps); i++) {
            low = isnan(values[low]) || values[i] < values[low] ? i : low;
            high = isnan(values[high]) || values[i] > values[high] ? i : high;
        }
        const int64_t ends[] = {ISO_MIN(low, high), ISO_MAX(low, high)};
        for (int i = 0; i < 1 + (low != high) && !isnan(values[low]); i++)
            fprintf(page, "%.1f,%.1f ", place(x, (double)ends[i] + 1), place(y, values[ends[i]]));
    }
    fputs("\"/>\n", page);
}

static void print_dots(FILE *page, const iso_series *series, int64_t steps, const axis *x, const axis *y)
{
    int64_t points = 0;
    for (int64_t i = 0; i < steps; i++)
        points += !isnan(series->values[i]);
    for (int64_t i = 0; i < steps && points <= MOST_DOTS; i++)
        if (!isnan(series->values[i]))
            fprintf(page,
                    "<circle class=%s cx=%.1f cy=%.1f r=3><title>step %" PRId64 ": %.5g</title></circle>\n",
                    series->style, place(x, (double)i + 1), place(y, series->values[i]), i + 1,
                    series->values[i]);
}

void iso_chart_print(FILE *page, const iso_chart *chart)
{
    const double steps = (double)chart->steps;
    const axis x = {0, steps, fmax(1, round_spacing(steps, chart->width / 80)), LEFT, chart->width - RIGHT};
    const axis y = value_axis(chart);
    fprintf(page, "<figure><figcaption>%s</figcaption>\n<svg role=img viewBox=\"0 0 %d %d\">\n", chart->title,
            chart->width, chart->height);
    print_axes(page, &x, &y);
    for (size_t s = 0; s < ISO_COUNT(chart->series) && chart->series[s].values; s++) {
        print_line(page, &chart->series[s], chart->steps, &x, &y);
        /* A line through one point would not show. */
        if (chart->series[s].marked || chart->steps == 1)
            print_dots(page, &chart->series[s], chart->steps, &x, &y);
    }
    fputs("</svg></figure>\n", page);
}
