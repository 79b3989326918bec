"""The host's memory pool: freed blocks wait in lists by size, for the next step to reuse.

The GIL is its lock, which also makes it safe across a fork.
"""

from libc.stdint cimport int64_t, uint64_t

from cysinga._utils.cgroups import memory_limit


cdef extern from "cysinga/_backends/cpu/system.h":
    void* cs_allocate_aligned(size_t alignment, size_t bytes)
    void cs_free_aligned(void* data)
    void* cs_map_memory(size_t bytes)
    void cs_unmap_memory(void* data, size_t bytes)

cdef extern from *:
    """
    /* AddressSanitizer is told which bytes of the pool are a tensor's, and each block has a gap. */
    #ifdef __SANITIZE_ADDRESS__
    #include <sanitizer/asan_interface.h>
    #define GAP 64
    #define forbid(data, size) ASAN_POISON_MEMORY_REGION(data, size)
    #define allow(data, size) ASAN_UNPOISON_MEMORY_REGION(data, size)
    #else
    #define GAP 0
    #define forbid(data, size) ((void)0)
    #define allow(data, size) ((void)0)
    #endif
    """
    const int GAP
    void forbid(void* data, size_t size)
    void allow(void* data, size_t size)
    int leading_zeros "__builtin_clzll"(unsigned long long)

cdef enum:
    ALIGNMENT = 64
    CLASSES = 256  # four sizes to each doubling
    MAPPED = 1 << 18  # from here up, blocks come straight from the system, and can go back to it
    SLACK = 1 << 25

cdef char* free_lists[CLASSES]  # a waiting block starts with the address of the next
cdef uint64_t last_used[CLASSES]
cdef uint64_t clock = 0
cdef int64_t in_use = 0, cached = 0, peak = 0
cdef int64_t cache_limit = memory_limit() // 8


cdef inline int size_class(int64_t nbytes) noexcept:
    cdef uint64_t last = max(nbytes, ALIGNMENT) - 1
    cdef int shift = 61 - leading_zeros(last)
    return 4 * shift + <int>(last >> shift & 3)


cdef inline int64_t class_size(int index) noexcept:
    return <int64_t>(index % 4 + 5) << (index // 4)


cdef char* from_system(int64_t size) noexcept:
    if size < MAPPED:
        return <char*>cs_allocate_aligned(ALIGNMENT, size)
    cdef char* data = <char*>cs_map_memory(size + GAP)
    if data != NULL:
        forbid(data + size, GAP)
    return data


cdef void to_system(char* data, int64_t size) noexcept:
    if size < MAPPED:
        cs_free_aligned(data)
    else:
        allow(data, size + GAP)
        cs_unmap_memory(data, size + GAP)


cdef inline char* pop(int index) noexcept:
    global cached
    cdef char* data = free_lists[index]
    allow(data, sizeof(char*))
    free_lists[index] = (<char**>data)[0]
    cached -= class_size(index)
    return data


cdef void shrink_cache(int64_t target) noexcept:
    """Give back the sizes that have gone unused the longest."""
    cdef int index, stalest
    while cached > max(target, 0):
        stalest = -1
        for index in range(CLASSES):
            if free_lists[index] != NULL and (stalest < 0 or last_used[index] < last_used[stalest]):
                stalest = index
        while free_lists[stalest] != NULL and cached > target:
            to_system(pop(stalest), class_size(stalest))


cdef char* acquire(int64_t nbytes) except NULL:
    global clock, in_use, peak
    cdef int index = size_class(nbytes)
    cdef int64_t size = class_size(index)
    cdef char* data
    clock += 1
    last_used[index] = clock
    if free_lists[index] != NULL:
        data = pop(index)
    else:
        # Sizes that never come back must not pile up: hold at most twice the peak in use.
        shrink_cache(2 * peak + SLACK - in_use)
        data = from_system(size)
        if data == NULL:
            shrink_cache(0)
            data = from_system(size)
        if data == NULL:
            raise MemoryError(f"cannot allocate {nbytes / 2.0**30:,.2f} GiB on the CPU")
    in_use += size
    peak = max(peak, in_use)
    forbid(data, size)
    allow(data, nbytes)
    return data


cdef void release(char* data, int64_t nbytes) noexcept:
    global cached, in_use
    cdef int index = size_class(nbytes)
    cdef int64_t size = class_size(index)
    in_use -= size
    if size > cache_limit:
        to_system(data, size)
        return
    shrink_cache(cache_limit - size)
    allow(data, sizeof(char*))
    (<char**>data)[0] = free_lists[index]
    forbid(data, size)
    free_lists[index] = data
    cached += size


def empty_cache():
    global peak
    shrink_cache(0)
    peak = in_use


def memory_stats():
    return {"in_use": in_use, "cached": cached, "peak": peak, "cache_limit": cache_limit}
