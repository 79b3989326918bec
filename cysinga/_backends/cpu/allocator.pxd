from libc.stdint cimport int64_t


cdef char* acquire(int64_t nbytes) except NULL
cdef void release(char* data, int64_t nbytes) noexcept
