/* Which instruction-set variants this processor can run. */
#include "kernel.h"

extern const cs_variant variant_baseline, variant_wide, variant_avx2, variant_avx512;

const cs_variant *cs_runnable_variant(int index) {
    const cs_variant *runnable[4] = {&variant_baseline};
    int count = 1;
#if defined(__x86_64__)
    /* The builtin also asks whether the operating system saves the wide registers. */
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef CS_HAS_WIDE
        runnable[count++] = &variant_wide;
#endif
        runnable[count++] = &variant_avx2;
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
            runnable[count++] = &variant_avx512;
    }
#endif
    return index < count ? runnable[index] : NULL;
}
