cpdef object autocast_dtype()


cdef class Op:
    cdef readonly str __name__, kind
    cdef readonly object forward, backward, composite, upcast, supports
    cdef readonly tuple activations
    cdef readonly bint autocasts, backward_is_ops

    cdef object dispatch(self, tuple arguments)
    cdef object run(self, tuple arguments, bint decompose)
    cdef object run_upcast(self, tuple arguments, bint decompose)
    cdef object run_cast(self, tuple arguments, bint decompose, object deciding)
    cdef bint takes_as_is(self, tuple arguments, int dtype) except -1
    cdef bint has_kernel_for(self, tuple arguments) except -1
