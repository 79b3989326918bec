"""The Python state that a recording was made under, and a quick check that it is unchanged."""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.math cimport copysign

from cysinga._core cimport Tensor, is_tracked

import random
import re
import sys
from collections import deque
from decimal import Decimal
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)

import numpy as np

from cysinga._graph.inspection import (
    Attributes,
    has_hidden_state,
    imported_modules,
    names_in,
    slots_of,
)

cdef enum:
    LARGEST = 4096  # elements. More would take longer to check than replay saves

cdef object MISSING = object()
cdef tuple GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
cdef tuple SHARED_GENERATORS = (random.seed.__self__, np.random.rand.__self__)
cdef frozenset PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes))
cdef tuple CONSTANT = (
    np.number, np.bool_, np.str_, np.dtype, np.ufunc, type(np.sum), range, Decimal, PurePath,
    re.Pattern, GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType,
    WrapperDescriptorType,
)
cdef frozenset READS_ALL = frozenset(("vars", "__dict__", "asdict", "astuple", "globals"))
cdef frozenset COMPUTES_NAMES = frozenset(("getattr", "attrgetter", "__getattribute__"))
# Python calls any other special method without its name being in the code.
cdef frozenset CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))
cdef frozenset NEVER_IMPLICIT = CONSTRUCTORS | frozenset((
    "__del__", "__repr__", "__init_subclass__", "__getstate__", "__setstate__", "__reduce__",
    "__reduce_ex__", "__annotate__", "__annotate_func__",
))
cdef tuple COLLECTIONS = (dict, list, tuple, set, frozenset, deque)
cdef frozenset ONLY_INTERFACES = frozenset("abc builtins collections.abc types typing".split())


@cython.final
cdef class Guards:
    """It follows variables into collections, functions and objects.

    The user's code is read, and what it names is watched. Where the code is another library's, all
    of an object's attributes are. So are those of an object whose class has `_unwatched`, but for
    those. What the user's code can get at and no guard can check is `unwatchable`.
    """

    cdef list dicts, collections, arrays, lookups, cells, tensors, generators
    cdef list data  # the tensors that could be arguments too
    cdef readonly bint has_users_code  # whose behaviour might depend on more than is watched

    # Only until `seal`.
    cdef dict seen, parts, obstacles  # by id: each object, what it leads to, and what is wrong
    cdef list waiting, namespaces, roots
    cdef set names, packages

    def __cinit__(self):
        self.dicts, self.collections, self.arrays, self.lookups, self.cells = [], [], [], [], []
        self.tensors, self.data, self.generators = [], [], []
        self.seen, self.parts, self.obstacles = {}, {}, {}
        self.waiting, self.namespaces, self.roots = [], [], []
        self.names, self.packages = {"forward", "backward"}, set()

    def add(self, value):
        """Watch an object's attributes, or the variables that a function uses."""
        self.roots.append(value)
        if id(value) in self.seen:
            return
        self.packages.add(package_of(getattr(value, "__module__", "")))
        self.waiting.append(value)
        while self.waiting:
            value = self.waiting.pop()
            if type(value) not in PLAIN and id(value) not in self.seen:
                self.seen[id(value)] = value
                self.visit(value)

    def has_drawn(self):
        """Whether one of Python's or NumPy's generators has moved on since it was found."""
        return any([state_of(generator) != state for generator, state in self.generators])

    def unwatchable(self):
        """Something that the step can get at, and whose changes would go unseen. Or else ""."""
        reached, found = list(self.roots) if self.obstacles else [], set()
        for value in reached:
            if id(value) in self.obstacles:
                return self.obstacles[id(value)]
            if id(value) not in found:
                found.add(id(value))
                reached += self.parts.get(id(value), ())
        return ""

    def watches_any(self, list tensors):
        for tensor in tensors:
            for known in self.data:
                if known is tensor:
                    return True
        return False

    def seal(self):
        """Let go of the objects themselves, so that a recording does not keep its model alive."""
        self.seen = self.parts = self.obstacles = None
        self.waiting = self.namespaces = self.roots = self.generators = None

    cdef follow(self, owner, parts):
        self.parts.setdefault(id(owner), []).extend(parts)
        self.waiting.extend(parts)

    cdef visit(self, value):
        if callable(value) and not isinstance(value, type) and not is_ours(value):
            self.has_users_code = True
        if isinstance(value, CONSTANT) or type(value) is type(Guards.add):  # a function of Cython's
            return
        if isinstance(value, MethodType):
            self.follow(value, (value.__self__, value.__func__))
        elif isinstance(value, (BuiltinMethodType, MethodWrapperType)):
            self.follow(value, () if isinstance(value.__self__, ModuleType) else (value.__self__,))
        elif type(value) is partial:
            self.follow(value, (value.func, value.args, value.keywords))
        elif type(value) is slice:
            self.follow(value, (value.start, value.stop, value.step))
        elif isinstance(value, FunctionType):
            self.add_function(value)
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self.generators.append((value, state_of(value)))
        elif isinstance(value, ModuleType):
            if value is random or value is np.random:
                self.waiting += SHARED_GENERATORS
            elif package_of(value.__name__) != "cysinga":
                self.add_namespace(value, vars(value))
        elif isinstance(value, type):
            self.add_class(value)
        else:
            self.add_contents(value)
            self.add_attributes(value)

    cdef add_contents(self, value):
        if isinstance(value, (dict, list, tuple, set, frozenset, deque, np.ndarray)):
            size = value.size if isinstance(value, np.ndarray) else len(value)
            if size > LARGEST:
                self.obstacles[id(value)] = (
                    f"{a_value_like(value)} of {size:,} elements, too many to check at each call"
                )
                return
        if isinstance(value, dict):
            self.follow(value, [*dict.keys(value), *self.add_dict(value)])
        if type(value) is not dict and isinstance(value, COLLECTIONS):
            members = tuple(value)  # a subclass of dict may keep an order of its own
            if not isinstance(value, (tuple, frozenset)):
                self.collections.append((value, len(value), members))
            self.follow(value, members)
        elif isinstance(value, np.ndarray):
            self.arrays.append((value, content_of(value)))
            self.follow(value, list(value.flat) if value.dtype == object else ())
        elif isinstance(value, Tensor):
            self.tensors.append((value, (<Tensor>value).memory, autograd_state(<Tensor>value)))
            self.data += [value] if type(value) is Tensor else []

    cdef add_attributes(self, value):
        kind, attributes = type(value), getattr(value, "__dict__", None)
        if hasattr(kind, "_unwatched"):
            self.has_users_code |= not is_ours(kind)
            self.packages.add(package_of(kind.__module__))
            # The library reads only its own, so another is no obstacle unless the user names it.
            watched = self.add_dict(attributes, value._unwatched)
            self.waiting += watched
            self.follow(value, [x for x in watched if callable(x) or hasattr(x, "_unwatched")])
            self.add_namespace(value, attributes, value._unwatched)
        elif is_ours(kind):
            return
        bases = [each for each in kind.__mro__ if not is_ours(each)]
        is_theirs = any([
            not self.is_users(each.__module__) and each.__module__ not in ONLY_INTERFACES
            for each in bases
        ])
        if len(bases) == len(kind.__mro__) and (
            has_hidden_state(kind) or isinstance(value, random.SystemRandom)
        ):
            self.obstacles[id(value)] = f"{a_value_like(value)}, whose changes cannot be watched"
            return
        namespaces = [Attributes(value, slots_of(kind))] if len(bases) == len(kind.__mro__) else []
        if type(attributes) is dict and not hasattr(kind, "_unwatched"):
            self.dicts.append((attributes, len(attributes), ()))
            namespaces.append(attributes)
        for namespace in namespaces:
            if is_theirs or kind is property or kind is staticmethod or kind is classmethod:
                self.look_up(value, namespace, list(namespace))
            elif namespace:
                self.add_namespace(value, namespace)
        self.add_methods(value, kind)

    cdef add_class(self, kind):
        """One that the code names, and so may call."""
        self.add_methods(kind, kind)
        for each in kind.__mro__:
            if self.is_users(each.__module__):
                self.look_up(kind, vars(each), CONSTRUCTORS)

    cdef add_methods(self, owner, kind):
        for each in kind.__mro__:
            if not self.is_users(each.__module__):
                continue
            # A class's namespace stands for it, when it is only known through an instance.
            key = self.seen.setdefault((id(each),), [each])
            self.parts.setdefault(id(owner), []).append(key)
            if len(key) == 1:
                key.append(namespace := vars(each))
                self.dicts.append((namespace, len(namespace), ()))
                self.add_namespace(key, namespace)
                self.look_up(key, namespace, [
                    name for name, member in namespace.items()
                    if name.startswith("__") and name not in NEVER_IMPLICIT
                    and isinstance(member, (FunctionType, staticmethod, classmethod))
                ])

    cdef bint is_users(self, module) except -1:
        """Code that is neither ours, nor Python's, nor a library's that the step only calls."""
        package = package_of(module)
        if package == "cysinga" or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self.packages or "-packages" not in path

    cdef list add_dict(self, mapping, unwatched=()):
        """Returns the values that are watched."""
        entries = []
        for key, value in dict.items(mapping):
            entries += [key, MISSING if unwatched and key in unwatched else value]
        self.dicts.append((mapping, len(mapping), tuple(entries)))
        return [value for value in entries[1::2] if value is not MISSING]

    cdef add_function(self, function):
        self.follow(function, (getattr(function, "__wrapped__", None),))
        variables = function.__globals__
        if not self.is_users(variables.get("__name__")):
            return
        parts = ("__defaults__", "__kwdefaults__")
        self.look_up(function, Attributes(function, set(parts)), parts)
        self.dicts.append((vars(function), len(vars(function)), ()))
        self.add_namespace(function, vars(function))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.cells.append((cell, contents_of(cell)))
            if name != "__class__":  # which is there for super()
                self.follow(function, (contents_of(cell),))
        found = names_in(function.__code__)
        read = variables if "globals" in found.variables else found.variables
        self.look_up(function, variables, read)
        for name in imported_modules(found.modules, variables.get("__package__")):
            self.lookups.append((sys.modules, name, sys.modules.get(name, MISSING)))
            self.follow(function, (sys.modules.get(name),))
        if "random" in found.attributes:
            self.waiting += SHARED_GENERATORS
        names = found.attributes - self.names
        self.names |= names
        for owner, namespace, unwatched in self.namespaces:
            self.look_up_named(owner, namespace, unwatched, names)

    cdef add_namespace(self, owner, namespace, unwatched=()):
        """Watch what the user's code names in it, now or once more of that code has been read."""
        self.namespaces.append((owner, namespace, unwatched))
        self.look_up_named(owner, namespace, unwatched, self.names)

    cdef look_up_named(self, owner, namespace, unwatched, names):
        is_module = isinstance(owner, ModuleType)
        if is_module and not self.is_users(owner.__name__):
            names = [name for name in names if is_data(namespace.get(name))]
        elif not READS_ALL.isdisjoint(names) or not (is_module or COMPUTES_NAMES.isdisjoint(names)):
            names = [*[key for key in namespace if not key.startswith(("__", "_abc_"))], *names]
        self.look_up(owner, namespace, [name for name in names if name not in unwatched])

    cdef look_up(self, owner, namespace, names):
        for name in names:
            if name in namespace:
                self.lookups.append((namespace, name, namespace[name]))
                self.follow(owner, (namespace[name],))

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
            if autograd_state(<Tensor>record[0]) != <int>record[2]:
                return False
        for record in self.arrays:
            if content_of(record[0]) != record[1]:
                return False
        for record in self.lookups:
            if not is_alike(record[0].get(record[1], MISSING), record[2]):
                return False
        for record in self.cells:
            if not is_alike(contents_of(record[0]), record[1]):
                return False
        return True


cdef inline int autograd_state(Tensor tensor) noexcept:
    return is_tracked(tensor) + 2 * (tensor.hooks is not None and len(tensor.hooks) > 0)


cdef tuple content_of(array):
    return array.shape, array.dtype, np.asarray(array).tobytes()


cdef str a_value_like(value):
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' or name == 'ndarray' else 'a'} {name}"


cdef bint is_data(value) except -1:
    """Of what another library's module holds. Its functions are taken to depend on no state."""
    return value is not None and not callable(value)


cdef str package_of(module):
    return str(module).partition(".")[0]


cdef bint is_ours(value) except -1:
    if isinstance(value, MethodType):
        return False  # its object could be anything
    if hasattr(value, "_unwatched") and not isinstance(value, type):
        value = type(value)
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
        return generator.getstate()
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
