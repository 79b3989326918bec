"""Holding SciPy's BLAS to one thread while our kernels may call it.

The pool splits products among its own threads, and overlapping calls into a threaded OpenBLAS have
returned wrong numbers. The setting is process-wide; the GIL guards the count of those holding it.
"""

from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

import os

from scipy.linalg import cython_blas

ctypedef int (*Getter)() noexcept nogil
ctypedef void (*Setter)(int) noexcept nogil

cdef Getter get_threads = NULL
cdef Setter set_threads = NULL
cdef int holders = 0, users_threads = 1

cdef void* library = dlopen(os.fsencode(cython_blas.__file__), RTLD_LAZY)
for prefix in (b"scipy_openblas", b"openblas", b"flexiblas") if library != NULL else ():
    if get_threads == NULL or set_threads == NULL:
        get_threads = <Getter>dlsym(library, prefix + b"_get_num_threads")
        set_threads = <Setter>dlsym(library, prefix + b"_set_num_threads")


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
