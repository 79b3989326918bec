cimport cython


@cython.final
cdef class Guards:
    cdef list dicts, collections, arrays, lookups, cells, tensors, generators
    cdef readonly bint has_users_code  # whose behaviour might depend on more than is watched

    # Only until `seal`.
    cdef dict seen
    cdef list waiting, namespaces
    cdef set names, packages

    cdef visit(self, value)
    cdef visit_object(self, value)
    cdef bint is_users(self, module) except -1
    cdef add_dict(self, mapping, unwatched=*)
    cdef add_function(self, function)
    cdef add_namespace(self, namespace)
    cdef look_up(self, namespace, names)
    cpdef bint check(self) except -1
