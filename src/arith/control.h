/* The float control register. A host program may have set it to flush subnormals or round another way, so
 * every public call that computes starts with ISO_DEFAULT_FLOATS, which restores it on return. */
#ifndef ISO_ARITH_CONTROL_H
#define ISO_ARITH_CONTROL_H

#include <fenv.h>

static inline fenv_t iso_enter_floats(void)
{
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

static inline void iso_leave_floats(const fenv_t *saved)
{
    fesetenv(saved);
}

#define ISO_DEFAULT_FLOATS \
    __attribute__((cleanup(iso_leave_floats), unused)) const fenv_t saved_floats = iso_enter_floats()

#endif
