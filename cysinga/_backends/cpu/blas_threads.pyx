"""Holding SciPy's BLAS to one thread while our kernels may call it.

The pool splits products among its own threads, and overlapping calls into a threaded OpenBLAS have
returned wrong numbers. The setting is process-wide; the GIL guards the count of those holding it.
"""

import os

from scipy.linalg import cython_blas


cdef extern from "cysinga/_backends/cpu/system.h":
    void* cs_find_function(const char* path, const char* name)

ctypedef int (*Getter)() noexcept nogil
ctypedef void (*Setter)(int) noexcept nogil

cdef Getter get_threads = NULL
cdef Setter set_threads = NULL
cdef int holders = 0, users_threads = 1

cdef bytes library = os.fsencode(cython_blas.__file__)
for prefix in (b"scipy_openblas", b"openblas", b"flexiblas"):
    if get_threads == NULL or set_threads == NULL:
        get_threads = <Getter>cs_find_function(library, prefix + b"_get_num_threads")
        set_threads = <Setter>cs_find_function(library, prefix + b"_set_num_threads")


cdef bint hold_blas() noexcept:
    """False if this BLAS has no such setting. Then call it from one thread, with the GIL."""
    global holders, users_threads
    if get_threads == NULL or set_threads == NULL:
        return False
    if holders == 0:
        users_threads = get_threads()
        set_threads(1)
    holders += 1
    return True


cdef void release_blas() noexcept:
    global holders
    if holders:
        holders -= 1
        if holders == 0:
            set_threads(users_threads)
