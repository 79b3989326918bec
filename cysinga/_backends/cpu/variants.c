/* What this processor has, and which instruction-set variants it can run. */
#include "kernel.h"
#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

cs_processor cs_cpu = {32 << 10, 512 << 10};

__attribute__((constructor)) static void describe_processor(void) {
    cs_cpu.first_cache = cs_max(cs_cpu.first_cache, cs_cache_bytes(1));
    int64_t second = cs_cache_bytes(2);
    if (second) cs_cpu.second_cache = cs_min(cs_max(second, 256 << 10), 2 << 20);
#if defined(__x86_64__)
    unsigned signature = 0, unused;
    __builtin_cpu_init();
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    int family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    cs_cpu.has_vnni = __builtin_cpu_supports("avx512vnni") != 0;
    cs_cpu.adds_beside_products = __builtin_cpu_is("amd") && family >= 0x19;
#endif
}

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int has_dotprod(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static int has_dotprod(void) {
    int answer = 0;
    size_t size = sizeof answer;
    return !sysctlbyname("hw.optional.arm.FEAT_DotProd", &answer, &size, NULL, 0) && answer;
}
#elif defined(__aarch64__)
static int has_dotprod(void) { return 0; }
#endif

extern const cs_variant variant_baseline, variant_wide, variant_avx2, variant_avx512,
    variant_dotprod;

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
#elif defined(__aarch64__)
    /* It has only run under emulation, so it is not the last, which is the default. */
    if (has_dotprod()) runnable[0] = &variant_dotprod, runnable[count++] = &variant_baseline;
#endif
    return index < count ? runnable[index] : NULL;
}
