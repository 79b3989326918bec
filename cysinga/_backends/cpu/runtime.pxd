from libc.stdint cimport int64_t

from cysinga._launch cimport CS_DTYPES, cs_launch


cdef extern from "cysinga/_backends/cpu/kernel.h" nogil:
    enum:
        CS_ANY_DTYPE, CS_DECLINE, CS_FLUSHES_DENORMALS, CS_CALLS_BLAS, CS_MAX_THREADS
    enum:
        CS_SUM, CS_PROD, CS_MIN, CS_MAX, CS_SUM_ABS, CS_SUM_SQUARES, CS_FIND
    enum:
        CS_STRIDE_H, CS_STRIDE_W, CS_PAD_H, CS_PAD_W, CS_DILATION_H, CS_DILATION_W, CS_GROUPS

    ctypedef void (*cs_task)(void* job, int64_t index, int thread) noexcept nogil
    ctypedef void (*cs_loop)(int64_t count, char** operands) noexcept nogil

    enum:
        CS_NOT_LOCAL, CS_MOST_FOLLOWERS, CS_MOST_COLD

    ctypedef struct cs_rows:
        int64_t sets, rows, width

    ctypedef struct cs_block:
        int64_t first, count

    ctypedef struct cs_blockwise:
        cs_rows (*rows)(const cs_launch*) noexcept nogil
        void (*run)(const cs_launch*, const cs_block*) noexcept nogil

    ctypedef struct cs_follower:
        const cs_blockwise* steps
        const cs_launch* launch
        const int64_t* locals
        bint flushes_denormals

    ctypedef struct cs_followers:
        int count
        cs_follower list[CS_MOST_FOLLOWERS]
        int64_t size, block_size
        const float* output
        const float* cold[CS_MOST_COLD]
        int64_t* finished
        char* scratch
        int64_t scratch_stride

    int64_t cs_block_rows(cs_rows shape)
    bint cs_is_local(const cs_block* block, int operand)
    void* cs_block_data(const cs_launch* launch, const cs_block* block, int operand)

    ctypedef struct cs_kernel:
        const char* name
        int dtype, flags
        int64_t (*plan)(const cs_launch*) noexcept nogil
        void (*run)(cs_launch*) noexcept nogil
        const void* table
        const char* signature
        const cs_blockwise* blockwise

    ctypedef struct cs_row:
        const char* name
        bint gives_bool
        cs_loop loops[CS_DTYPES]

    ctypedef union cs_total:
        double real
        int64_t integer

    ctypedef struct cs_reducer:
        void (*row)(cs_total*, const void*, int64_t, const void*, int64_t) noexcept nogil
        void (*columns)(
            cs_total*, const void*, int64_t, int64_t, int64_t, const void*, int64_t
        ) noexcept nogil

    ctypedef struct cs_variant:
        const char* name
        const cs_row* rows
        const cs_kernel** kernels
        const cs_loop** casts
        const cs_reducer** reducers
        void (*transpose)(void*, int64_t, const void*, int64_t, int64_t, int64_t) noexcept nogil

    ctypedef struct cs_arena:
        char* memory
        int64_t used

    void* cs_take(cs_arena* arena, int64_t nbytes)


ctypedef int64_t (*Planner)(const cs_launch*) noexcept nogil
ctypedef void (*Runner)(cs_launch*) noexcept nogil

cdef const cs_variant* simd() noexcept nogil
cdef void parallel(int threads, int64_t count, cs_task task, void* job) noexcept nogil
cdef void execute(const cs_kernel* kernel, cs_launch* launch) noexcept nogil
cdef void execute_with(
    const cs_kernel* kernel, cs_launch* launch, cs_followers* followers
) noexcept nogil
cdef int register(
    bytes name, Runner run, const char* signature, dtypes=*, Planner plan=*, int flags=*,
    size_t table=*, const cs_blockwise* blockwise=*,
) except -1
cdef const cs_kernel* choose_kernel(str name, cs_launch* launch, int64_t* workspace) except NULL
