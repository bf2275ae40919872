/* Line charts as inline SVG. The page's style sheet colours them by class. */
#ifndef ISO_RUN_CHART_H
#define ISO_RUN_CHART_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    const char *style;    /* a CSS class */
    const double *values; /* of steps 1 to `steps`; NaN where there is none */
    bool marked;          /* whether each point gets a dot that shows its value */
} iso_series;

typedef struct {
    const char *title; /* markup */
    int width, height;
    int64_t steps;
    bool from_zero;
    iso_series series[3]; /* those with values */
} iso_chart;

/* The markup's size is bounded whatever the number of steps. The caller sets the C locale. */
void iso_chart_print(FILE *page, const iso_chart *chart);

#endif
