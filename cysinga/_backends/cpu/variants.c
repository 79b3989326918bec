/* What this processor has, and which instruction-set variants it can run. */
#include <unistd.h>

#include "kernel.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

cs_processor cs_cpu = {32 << 10, 512 << 10};

__attribute__((constructor)) static void describe_processor(void) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    cs_cpu.first_cache = cs_max(cs_cpu.first_cache, sysconf(_SC_LEVEL1_DCACHE_SIZE));
    long second = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (second > 0) cs_cpu.second_cache = cs_min(cs_max(second, 256 << 10), 2 << 20);
#endif
#if defined(__x86_64__)
    unsigned signature = 0, unused;
    __builtin_cpu_init();
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    int family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    cs_cpu.has_vnni = __builtin_cpu_supports("avx512vnni") != 0;
    cs_cpu.adds_beside_products = __builtin_cpu_is("amd") && family >= 0x19;
#endif
}

extern const cs_variant variant_baseline, variant_wide, variant_avx2, variant_avx512;

const cs_variant *cs_runnable_variant(int index) {
    const cs_variant *runnable[4] = {&variant_baseline};
    int count = 1;
#if defined(__x86_64__)
    /* The builtin also asks whether the operating system saves the wide registers. */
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
