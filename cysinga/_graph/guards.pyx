"""The Python state that a recording was made under, and a quick check that it is unchanged."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.math cimport copysign

from cysinga._core cimport Tensor, is_tracked

import random
import sys
from collections import deque
from collections.abc import Mapping
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)

import numpy as np

cdef enum:
    LARGEST = 4096  # of a longer collection, only the length is checked

cdef object MISSING = object()
cdef tuple GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
cdef tuple SHARED_GENERATORS = (random.seed.__self__, np.random.rand.__self__)
cdef tuple PLAIN = (type(None), int, float, str, bytes, np.generic, np.dtype)
cdef frozenset READS_ALL = frozenset(("vars", "__dict__", "asdict", "astuple"))


class Slots(Mapping):
    """An object's slots, as a live mapping."""

    def __init__(self, owner):
        self.owner = owner
        self.names = {
            name
            for kind in type(owner).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType)
        }

    def __getitem__(self, name):
        if name not in self.names or not hasattr(self.owner, name):
            raise KeyError(name)
        return getattr(self.owner, name)

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@cython.final
cdef class Guards:
    """It follows variables into collections, functions and objects.

    An object whose class has `_unwatched` has every attribute watched, but for those. Other
    objects, and the user's classes and modules, have those watched that the user's code names.
    """

    cdef list dicts, collections, arrays, lookups, cells, tensors, generators
    cdef readonly bint has_users_code  # whose behaviour might depend on more than is watched

    # Only until `seal`.
    cdef dict seen
    cdef list waiting, namespaces
    cdef set names, packages

    def __cinit__(self):
        self.dicts, self.collections, self.arrays, self.lookups, self.cells = [], [], [], [], []
        self.tensors, self.generators = [], []
        self.seen, self.waiting, self.namespaces = {}, [], []
        self.names, self.packages = {"__call__", "forward", "backward"}, set()

    def add(self, value):
        """Watch an object's attributes, or the variables that a function uses."""
        if id(value) in self.seen:
            return
        self.packages.add(package_of(getattr(value, "__module__", "")))
        self.waiting.append(value)
        while self.waiting:
            value = self.waiting.pop()
            if not isinstance(value, PLAIN) and id(value) not in self.seen:
                self.seen[id(value)] = value
                self.visit(value)

    def has_drawn(self):
        """Whether one of Python's or NumPy's generators has moved on since it was found."""
        return any([state_of(generator) != state for generator, state in self.generators])

    def seal(self):
        """Let go of the objects themselves, so that a recording does not keep its model alive."""
        self.seen = self.waiting = self.namespaces = self.generators = None

    cdef visit(self, value):
        if callable(value) and not isinstance(value, type) and not is_ours(value):
            self.has_users_code = True
        if isinstance(value, dict):
            self.add_dict(value)
        elif isinstance(value, (list, tuple, set, deque)):
            members = tuple(value) if len(value) <= LARGEST else ()
            if not isinstance(value, tuple):
                self.collections.append((value, len(value), members))
            self.waiting += members
        elif isinstance(value, np.ndarray):
            if value.size <= LARGEST:
                self.arrays.append((value, value.tobytes()))
        elif isinstance(value, MethodType):
            self.waiting += [value.__self__, value.__func__]
        elif isinstance(value, BuiltinMethodType):
            self.waiting.append(value.__self__)
        elif isinstance(value, (staticmethod, classmethod)):
            self.waiting.append(value.__func__)
        elif isinstance(value, property):
            self.waiting += [value.fget, value.fset]
        elif isinstance(value, partial):
            self.waiting += [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            self.add_function(value)
        elif isinstance(value, GENERATORS):
            self.generators.append((value, state_of(value)))
        elif isinstance(value, ModuleType):
            if value is random or value is np.random:
                self.waiting += SHARED_GENERATORS
            elif self.is_users(value.__name__):
                self.add_namespace(vars(value))
        elif isinstance(value, type):
            if self.is_users(value.__module__):
                self.add_namespace(vars(value))
                self.waiting += value.__bases__
        else:
            self.visit_object(value)

    cdef visit_object(self, value):
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, Tensor):
            self.tensors.append((value, (<Tensor>value).memory, is_tracked(<Tensor>value)))
        if hasattr(type(value), "_unwatched"):
            self.has_users_code |= not is_ours(type(value))
            self.packages.add(package_of(type(value).__module__))
            self.add_dict(attributes, value._unwatched)
        elif type(attributes) is dict and not is_ours(type(value)):
            self.dicts.append((attributes, len(attributes), ()))
            self.add_namespace(attributes)
        if hasattr(type(value), "__slots__") and self.is_users(type(value).__module__):
            self.add_namespace(Slots(value))
        self.waiting.append(type(value))

    cdef bint is_users(self, module) except -1:
        """Code that is neither ours, nor Python's, nor a library's that the step only calls."""
        package = package_of(module)
        if package == "cysinga" or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self.packages or "-packages" not in path

    cdef add_dict(self, mapping, unwatched=None):
        is_data = unwatched is None and len(mapping) > LARGEST
        items = [] if is_data else list(dict.items(mapping))
        entries = []
        for key, value in items:
            entries += [key, MISSING if unwatched and key in unwatched else value]
        self.dicts.append((mapping, len(mapping), tuple(entries)))
        self.waiting += entries[1::2]

    cdef add_function(self, function):
        self.waiting.append(getattr(function, "__wrapped__", None))
        if not self.is_users(function.__globals__.get("__name__")):
            return
        self.waiting += [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            self.cells.append((cell, contents_of(cell)))
            self.waiting.append(contents_of(cell))
        codes, names = [function.__code__], set()
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            self.look_up(function.__globals__, code.co_names)
            names.update(code.co_names, [x for x in code.co_consts if isinstance(x, str)])
        if "random" in names:
            self.waiting += SHARED_GENERATORS
        names -= self.names
        self.names |= names
        for namespace in self.namespaces:
            self.look_up(namespace, names)

    cdef add_namespace(self, namespace):
        self.namespaces.append(namespace)
        self.look_up(namespace, self.names)

    cdef look_up(self, namespace, names):
        if not READS_ALL.isdisjoint(names) and len(namespace) <= LARGEST:
            names = [name for name in namespace if not name.startswith("__")] + list(names)
        for name in names:
            if name in namespace:
                self.lookups.append((namespace, name, namespace[name]))
                self.waiting.append(namespace[name])

    def check(self):
        cdef tuple record, members
        cdef Py_ssize_t index, cursor
        cdef PyObject* key
        cdef PyObject* value
        for record in self.dicts:
            if len(record[0]) != <Py_ssize_t>record[1]:
                return False
            members, cursor = record[2], 0
            for index in range(0, len(members), 2):
                if not PyDict_Next(record[0], &cursor, &key, &value):
                    return False
                if not is_alike(<object>key, members[index]):
                    return False
                then = members[index + 1]
                if then is not MISSING and not is_alike(<object>value, then):
                    return False
        for record in self.collections:
            if len(record[0]) != <Py_ssize_t>record[1] or not are_alike(record[0], record[2]):
                return False
        for record in self.tensors:
            if (<Tensor>record[0]).memory is not record[1]:
                return False
            if is_tracked(<Tensor>record[0]) != (record[2] is True):
                return False
        for record in self.arrays:
            if record[0].tobytes() != record[1]:
                return False
        for record in self.lookups:
            if not is_alike(record[0].get(record[1], MISSING), record[2]):
                return False
        for record in self.cells:
            if not is_alike(contents_of(record[0]), record[1]):
                return False
        return True


cdef str package_of(module):
    return str(module).partition(".")[0]


cdef bint is_ours(value) except -1:
    if isinstance(value, MethodType):
        return False  # its object could be anything
    if isinstance(value, FunctionType):  # a wrapper can take on the module of what it wraps
        if package_of(value.__globals__.get("__name__")) != "cysinga":
            return False
    return package_of(getattr(value, "__module__", "")) == "cysinga"


cdef inline bint is_alike(now, then) except -1:
    return now is then or (type(now) is type(then) and is_equal(now, then))


cdef bint is_equal(now, then) except -1:
    if type(now) is tuple:
        return len(now) == len(then) and are_alike(now, then)
    if type(now) is float:
        return now == then and copysign(1, now) == copysign(1, then)
    return type(now) in (int, str) and now == then


cdef bint are_alike(now, tuple then) except -1:
    for member, earlier in zip(now, then):
        if not is_alike(member, earlier):
            return False
    return True


cdef object state_of(generator):
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.Generator):
        return plain(generator.bit_generator.state)
    return plain(generator.get_state(legacy=False))


cdef object plain(state):
    if isinstance(state, dict):
        return [plain(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


cdef object contents_of(cell):
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
