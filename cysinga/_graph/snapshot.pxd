cimport cython


@cython.final
cdef class Snapshot:
    cdef list dicts, lists, lookups, cells
    cdef dict seen
    cdef readonly bint has_users_code  # whose behaviour might depend on more than is watched

    cdef follow(self, value)
    cdef add_dict(self, mapping, unwatched)
    cdef add_function(self, function)
    cpdef bint holds(self) except -1
