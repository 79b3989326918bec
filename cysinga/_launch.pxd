from libc.stdint cimport int64_t


cdef extern from "cysinga/_launch.h" nogil:
    enum:
        CS_MAX_DIMS, CS_MAX_OPERANDS, CS_MAX_INTS, CS_MAX_REALS, CS_ABSENT
    enum:  # only the dtypes that some Cython file names
        CS_BOOL, CS_UINT8, CS_INT32, CS_INT64, CS_BFLOAT16, CS_FLOAT32, CS_FLOAT64, CS_DTYPES

    ctypedef struct cs_view:
        char* data
        int dtype, ndim
        int64_t integer
        double real
        int64_t shape[CS_MAX_DIMS]
        int64_t strides[CS_MAX_DIMS]

    ctypedef struct cs_launch:
        int outputs, operands
        int64_t ints[CS_MAX_INTS]
        double reals[CS_MAX_REALS]
        int threads, precision
        char* workspace
        const void* table
        const void* followers
        int faulted
        int64_t fault_value
        cs_view views[CS_MAX_OPERANDS]

    int64_t cs_itemsize(int dtype)
    bint cs_is_float(int dtype)
    bint cs_is_integer(int dtype)
    int cs_compute_dtype(int dtype)
    int cs_promote(int a, int b)
    int64_t cs_size(const cs_view* view)
    int64_t cs_min(int64_t a, int64_t b)
    int64_t cs_max(int64_t a, int64_t b)
    int64_t cs_abs(int64_t a)
    int64_t cs_ceil_div(int64_t a, int64_t b)
    int64_t cs_round_up(int64_t a, int64_t b)
