#include "backends/cpu/features.h"

#include <stdlib.h>

#include "base/error.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool apple_has(const char *name)
{
    int present = 0;
    return !sysctlbyname(name, &present, &(size_t){sizeof present}, NULL, 0) && present;
}

#define HAS_DOTPROD apple_has("hw.optional.arm.FEAT_DotProd")
#define HAS_I8MM apple_has("hw.optional.arm.FEAT_I8MM")
#elif defined(__aarch64__)
#include <sys/auxv.h>

#define HAS_DOTPROD (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#define HAS_I8MM (getauxval(AT_HWCAP2) & HWCAP2_I8MM)
#elif defined(__x86_64__)
#include <cpuid.h>

/* Older compilers have no name for it in __builtin_cpu_supports. */
__attribute__((unused)) static bool has_avxvnni(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
}
#endif

/* Lets the tests reach, on one processor, the kernels that others would get. */
__attribute__((unused)) static bool allowed(const char *feature)
{
    const char *mask = getenv("ISOBIT_CPU_MASK");
    return !mask || !strstr(mask, feature);
}

iso_status iso_choose_kernels(iso_isa isa, iso_kernel_set *set)
{
#if defined(ISO_REFERENCE_ONLY)
#elif defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni") && allowed("vnni");
    const bool winograd = __builtin_cpu_is("amd") && allowed("winograd");
#elif defined(__aarch64__)
    const bool dotprod = HAS_DOTPROD && allowed("dotprod");
#endif
    /* The fastest first. */
    const iso_kernel_set sets[] = {
#if defined(ISO_REFERENCE_ONLY)
#elif defined(__x86_64__)
        {ISO_ISA_AVX512, "avx512", &iso_kernels_vnni, vnni, winograd},
        {ISO_ISA_AVX512, "avx512 without vnni", &iso_kernels_avx512, avx512},
        {ISO_ISA_AVX2, "avx2 with vnni", &iso_kernels_avxvnni, avx2 && has_avxvnni() && allowed("vnni")},
        {ISO_ISA_AVX2, "avx2", &iso_kernels_avx2, avx2, winograd},
#elif defined(__aarch64__)
        {ISO_ISA_NEON, "neon with i8mm", &iso_kernels_i8mm, dotprod && HAS_I8MM && allowed("i8mm")},
        {ISO_ISA_NEON, "neon with dotprod", &iso_kernels_dotprod, dotprod},
        {ISO_ISA_NEON, "neon", &iso_kernels_neon, true},
#endif
        {ISO_ISA_REFERENCE, "reference", NULL, true},
    };
    for (size_t i = 0; i < ISO_COUNT(sets); i++)
        if (sets[i].present && (isa == ISO_ISA_AUTO || isa == sets[i].isa)) {
            *set = sets[i];
            return ISO_OK;
        }
    return iso_fail(ISO_UNSUPPORTED, "this processor does not have %s",
                    isa == ISO_ISA_AVX2     ? "avx2"
                    : isa == ISO_ISA_AVX512 ? "avx512"
                                            : "neon");
}
