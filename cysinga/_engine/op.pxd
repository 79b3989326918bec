cdef class Op:
    cdef readonly str __name__, kind
    cdef readonly object forward, backward, composite, upcast, supports

    cdef object dispatch(self, tuple arguments)
    cdef object run(self, tuple arguments, bint decompose)
    cdef object run_upcast(self, tuple arguments, bint decompose)
    cdef bint has_kernel_for(self, tuple arguments) except -1
