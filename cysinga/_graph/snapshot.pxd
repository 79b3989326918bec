cimport cython


@cython.final
cdef class Snapshot:
    cdef list dicts, lists, lookups, cells
    cdef dict seen

    cdef follow(self, value)
    cdef add_dict(self, mapping, unwatched)
    cdef add_function(self, function)
    cpdef bint holds(self) except -1
