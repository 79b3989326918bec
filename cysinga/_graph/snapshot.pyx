"""The Python state that a recording was made under, and a quick check that it still holds."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject

import functools
from types import CodeType, FunctionType, MethodType, ModuleType

cdef enum:
    LARGEST = 4096  # of a longer list or dict, only the length is checked

cdef object MISSING = object()
cdef tuple NUMBERS = (int, float, str)


@cython.final
cdef class Snapshot:
    """It follows attributes into lists, tuples and dicts, and into objects of a class that has
    `_unwatched`, the names of the attributes that a replay does not depend on."""

    def __cinit__(self):
        self.dicts, self.lists, self.lookups, self.cells, self.seen = [], [], [], [], {}

    def add(self, value):
        """Watch an object's attributes, or the variables that a function uses."""
        if id(value) in self.seen or isinstance(value, (type, ModuleType)):
            return
        self.seen[id(value)] = value
        if isinstance(value, MethodType):
            self.add(value.__self__)
            self.add(value.__func__)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(part)
        elif isinstance(value, FunctionType):
            self.add_function(value)
        elif isinstance(value, dict):
            self.add_dict(value, ())
        elif isinstance(value, (list, tuple)):
            members = tuple(value) if len(value) <= LARGEST else ()
            if isinstance(value, list):
                self.lists.append((value, len(value), members))
            for member in members:
                self.follow(member)
        elif type(getattr(value, "__dict__", None)) is dict:
            self.add_dict(vars(value), getattr(value, "_unwatched", ()))
            self.has_users_code |= not is_ours(type(value))
            for name in ("forward", "__call__"):
                if isinstance(getattr(type(value), name, None), FunctionType):
                    self.follow(getattr(type(value), name))

    cdef follow(self, value):
        if isinstance(value, (dict, list, tuple)) or hasattr(type(value), "_unwatched"):
            self.add(value)
        elif callable(value) and not isinstance(value, type) and not is_ours(value):
            self.has_users_code = True
            if isinstance(value, (FunctionType, MethodType, functools.partial)):
                self.add(value)

    cdef add_dict(self, mapping, unwatched):
        items = list(dict.items(mapping)) if len(mapping) <= LARGEST else []
        entries = []
        for key, value in items:
            entries += [key, MISSING if unwatched and key in unwatched else value]
        self.dicts.append((mapping, len(mapping), tuple(entries)))
        for value in entries[1::2]:
            self.follow(value)

    cdef add_function(self, function):
        for cell in function.__closure__ or ():
            self.cells.append((cell, contents_of(cell)))
            self.follow(contents_of(cell))
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for name in code.co_names:
                if name in function.__globals__:
                    self.lookups.append((function.__globals__, name, function.__globals__[name]))
                    self.follow(function.__globals__[name])

    cpdef bint holds(self) except -1:
        cdef tuple record, members
        cdef Py_ssize_t place, cursor
        cdef PyObject* key
        cdef PyObject* value
        for record in self.dicts:
            if len(record[0]) != record[1]:
                return False
            members, cursor = record[2], 0
            for place in range(0, len(members), 2):
                if not PyDict_Next(record[0], &cursor, &key, &value):
                    return False
                if not is_alike(<object>key, members[place]):
                    return False
                then = members[place + 1]
                if then is not MISSING and not is_alike(<object>value, then):
                    return False
        for record in self.lists:
            if len(record[0]) != record[1]:
                return False
            members = record[2]
            for place in range(len(members)):
                if not is_alike(record[0][place], members[place]):
                    return False
        for record in self.lookups:
            if not is_alike((<dict>record[0]).get(record[1], MISSING), record[2]):
                return False
        for record in self.cells:
            if not is_alike(contents_of(record[0]), record[1]):
                return False
        return True


cdef bint is_ours(value) except -1:
    if isinstance(value, MethodType):
        return False  # its object could be anything
    return str(getattr(value, "__module__", "")).startswith("cysinga.")


cdef inline bint is_alike(now, then) except -1:
    return now is then or (type(now) is type(then) and type(now) in NUMBERS and now == then)


cdef object contents_of(cell):
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
