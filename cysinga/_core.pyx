"""Block, Device, Tensor, and the one point through which every kernel is launched."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject, PyTypeObject
from cpython.type cimport PyType_Modified
from libc.stdint cimport int64_t
from libc.string cimport memmove

from cysinga._launch cimport (
    CS_MAX_DIMS,
    cs_is_float,
    cs_is_integer,
    cs_itemsize,
    cs_launch,
    cs_size,
    cs_view,
)
from cysinga._layout cimport (
    extent,
    is_contiguous,
    is_dense,
    may_overlap,
    memory_order,
    repeats_elements,
    same_layout,
)

import numpy as np

MAX_DIMS = CS_MAX_DIMS

cdef int64_t MAX_ELEMENTS = 1 << 59  # so that no count of bytes can overflow
cdef Device host = None
cdef dict operators = {}

include "_core_dtypes.pxi"
include "_core_launch.pxi"
include "_core_buffer.pxi"


@cython.auto_pickle(False)
cdef class Device:
    """A place where tensors live and kernels run."""

    _has_16_bit_kernels = False  # for the activations of an Op

    def __init__(self):
        raise TypeError("Device: get one from cysinga.device")

    cdef char* allocate(self, int64_t nbytes) except NULL:
        raise NotImplementedError

    cdef void free(self, char* data, int64_t nbytes) noexcept:
        pass

    cdef int run(self, str kernel, cs_launch* launch) except -1:
        raise NotImplementedError

    def synchronize(self):
        """Wait for the work that has been launched, and raise any error that it met."""

    def empty_cache(self):
        """Give the freed blocks that the device's pool is holding back to the system."""
        raise NotImplementedError

    def _empty_pool(self):
        """`empty_cache`, without disturbing what graph mode holds."""
        self.empty_cache()

    def memory_stats(self):
        """Bytes ``in_use``, their ``peak`` since `empty_cache`, ``cached``, and ``cache_limit``."""
        raise NotImplementedError

    def _workspace(self, node):
        """The scratch bytes that a recorded node needs, or None if no kernel here takes it."""
        raise NotImplementedError

    def _row_length(self, node):
        """If the node is worth running a block of rows at a time, their length, or 0 for any."""
        return None

    def _facts(self):
        """For a report on the hardware and its libraries."""
        return {}

    def _fuse(self, nodes):
        """The device's own graph passes, which come last."""
        return nodes

    def _program(self, nodes, addresses, arena_size):
        """Recorded nodes made ready to run many times, and the bytes that each run needs."""
        raise NotImplementedError

    def _communicator(self, group):
        """What sums this device's tensors over ranks. None if they go through the host."""

    def __reduce__(self):
        return host_device, ()

    def __repr__(self):
        return f"Device({self.name!r})"


cdef class Program:
    """A device's form of a list of launches. Each operand lies at an offset from some slot."""

    cdef int run(self, char** slots, object stopwatch) except -1:
        raise NotImplementedError


def set_host(Device device not None):
    global host
    host = no_memory.device = device


def host_device():
    return host


@cython.final
@cython.no_gc
@cython.freelist(16)
@cython.auto_pickle(False)
cdef class Block:
    """A run of device memory: ``size`` bytes, starting ``offset`` bytes into an allocation."""

    def __cinit__(self):
        self.version = &self.own_version

    def __init__(self):
        raise TypeError("Block: get one from Tensor.block")

    def __dealloc__(self):
        if self.data != NULL and self.owner is None:
            self.device.free(self.data, self.size)

    @property
    def ref_count(self):
        """How many tensors share the allocation. Its sub-blocks all show the same count."""
        return (self.parent or self).references

    @property
    def _version(self):
        return self.version[0]

    @_version.setter
    def _version(self, version):
        self.version[0] = version

    @property
    def _signature(self):
        return self.signature

    def _defer(self, bint deferred):
        self.deferred = deferred

    def _overlaps(self, Block other not None):
        return blocks_overlap(self, other)

    @property
    def _is_borrowed(self):
        return self.owner is not None

    def _tensor(self, dtype, shape, strides, int64_t offset):
        """A tensor that starts `offset` bytes into this whole allocation."""
        cdef Tensor start = Tensor.__new__(Tensor)
        cdef cs_view view = start.view
        view.data, view.dtype = self.data + offset, dtype_code(dtype)
        attach(start, self, &view)
        return start._view(shape, strides)

    def __repr__(self):
        return f"Block(size={self.size}, offset={self.offset}, ref_count={self.ref_count})"


@cython.no_gc_clear  # __dealloc__ needs the Block
@cython.freelist(16)
@cython.auto_pickle(False)
cdef class Tensor:
    """Tensor(shape, device=None, dtype=float32, requires_grad=False)

    A typed, strided array on a device. The constructor fills it with zeros.
    """

    def __init__(self, shape=(), device=None, dtype=None, requires_grad=False):
        if getattr(shape, "ndim", 0):
            raise TypeError("Tensor: it takes a shape; for the values of an array, use from_numpy")
        cdef Tensor fresh = empty(shape, "float32" if dtype is None else dtype, device)
        launch("copy", (fresh,), (0,))
        self._take_memory(fresh)
        self.requires_grad = requires_grad

    def __cinit__(self):
        # Whatever a subclass's __init__ forgets, the tensor is a valid, empty one.
        self.view.ndim = 1
        self.view.data = <char*>&self.view
        self.memory = no_memory

    def __dealloc__(self):
        self.memory.references -= 1

    @property
    def shape(self):
        """The length of each axis."""
        return tuple([self.view.shape[axis] for axis in range(self.view.ndim)])

    @property
    def strides(self):
        """The bytes from one element to the next, along each axis."""
        return tuple([stride * cs_itemsize(self.view.dtype) for stride in self._strides])

    @property
    def ndim(self):
        """The number of axes."""
        return self.view.ndim

    @property
    def size(self):
        """The number of elements."""
        return cs_size(&self.view)

    @property
    def dtype(self):
        """The element type, as a NumPy dtype."""
        return dtypes[self.view.dtype]

    @property
    def device(self):
        """The device that holds the elements."""
        return self.memory.device

    @property
    def block(self):
        """The part of its allocation that this tensor spans."""
        cdef int64_t low, high, itemsize = cs_itemsize(self.view.dtype)
        cdef Block part = Block.__new__(Block)
        extent(&self.view, &low, &high)
        part.parent = self.memory
        part.device = self.memory.device
        part.size = (high - low) * itemsize
        part.offset = self.view.data - self.memory.data + low * itemsize
        return part

    @property
    def requires_grad(self):
        """Whether operations on this tensor are recorded for ``backward``."""
        return is_tracked(self)

    @requires_grad.setter
    def requires_grad(self, bint wanted):
        if wanted == is_tracked(self):
            return
        if self._has_history:
            raise ValueError("requires_grad: this tensor has a recorded history; use detach()")
        if not cs_is_float(self.view.dtype):
            raise TypeError(f"requires_grad: only float tensors have gradients, not {self.dtype}")
        self.wants_grad = wanted
        self.writes += wanted  # so that the views it already has will follow it
        self.memory.signature ^= <size_t><PyObject*>self
        self.base = None

    @property
    def grad(self):
        """The sum of the gradients that ``backward`` has left here, or None."""
        gradient = gradient_of(self)
        if current_observer != NULL:
            observer().gradient_used(self, gradient, False)
        return gradient

    @grad.setter
    def grad(self, Tensor gradient):
        if gradient is not None:
            if gradient.shape != self.shape:
                raise ValueError(f"grad: shape {gradient.shape} is not the tensor's {self.shape}")
            if gradient.view.dtype != self.view.dtype:
                raise TypeError(f"grad: dtype {gradient.dtype} is not the tensor's {self.dtype}")
            if gradient.device is not self.device:
                raise ValueError(f"grad: it is on {gradient.device}, the tensor on {self.device}")
            if is_tracked(gradient) or has_gradient(gradient) or gradient is self:
                gradient = alias(gradient)
        if current_observer != NULL:
            observer().gradient_used(self, self.gradient, True)
        set_gradient(self, gradient)

    def is_contiguous(self):
        """Whether the elements lie in row-major order, with no gaps."""
        return is_contiguous(&self.view)

    @property
    def _strides(self):
        """The strides, in elements."""
        return tuple([self.view.strides[axis] for axis in range(self.view.ndim)])

    @property
    def _memory(self):
        """The whole allocation."""
        return self.memory

    @property
    def _offset(self):
        return (self.view.data - self.memory.data) // cs_itemsize(self.view.dtype)

    @property
    def _address(self):
        return <size_t>self.view.data

    @property
    def _is_float(self):
        return cs_is_float(self.view.dtype)

    @property
    def _is_integer(self):
        return cs_is_integer(self.view.dtype)

    @property
    def _is_dense(self):
        return is_dense(&self.view)

    @property
    def _is_channels_last(self):
        """Dense, in row-major order but for axis 1, which is innermost."""
        cdef int64_t expected = 1
        cdef int place, axis, ndim = self.view.ndim
        for place in range(ndim):
            axis = 1 if place == 0 else 0 if place == ndim - 1 else ndim - place
            if self.view.shape[axis] != 1 and self.view.strides[axis] != expected:
                return False
            expected *= self.view.shape[axis]
        return True

    @property
    def _has_history(self):
        return self.node is not None or is_stale_view(self)

    def _same_layout(self, Tensor other not None):
        return same_layout(&self.view, &other.view)

    def _shares_block(self, Tensor other not None):
        return self.memory is other.memory

    def _overlaps(self, Tensor other not None):
        return self.device is other.device and may_overlap(&self.view, &other.view)

    def _view(self, shape, strides, int64_t shift=0):
        """Another view of the same Block, `shift` elements along, with no history."""
        cdef Tensor result = Tensor.__new__(Tensor)
        cdef cs_view view = self.view
        cdef int64_t low, high, itemsize = cs_itemsize(view.dtype)
        read_shape(shape, &view)
        for axis in range(view.ndim):
            view.strides[axis] = strides[axis]
        extent(&view, &low, &high)
        if high:
            view.data += shift * itemsize
            low = view.data - self.memory.data + low * itemsize
            high = view.data - self.memory.data + high * itemsize
            if low < 0 or high > self.memory.size:
                raise IndexError("view: it would reach outside the tensor's memory")
        attach(result, self.memory, &view)
        return result

    def _take_memory(self, Tensor source not None):
        """Become a view of `source`'s elements, with no history and no gradient."""
        if current_observer != NULL and self.memory is not no_memory:
            observer().graph_break("gives a tensor new memory")
        self.memory.signature += 1
        attach(self, source.memory, &source.view)
        self.node = self.base = self.gradient = self.lazy_gradient = None
        self.no_grad_view = False
        self.wants_grad = self.wants_grad and cs_is_float(self.view.dtype)

    def __len__(self):
        if self.view.ndim == 0:
            raise TypeError("len: a 0-d tensor has no length")
        return self.view.shape[0]

    def __hash__(self):
        return <Py_ssize_t><PyObject*>self >> 4

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        export_buffer(self, buffer, flags)

    def __releasebuffer__(self, Py_buffer* buffer):
        release_buffer(buffer)

    # Python finds operators in the type's C slots, so each needs a line here. The operations,
    # which sit above the core, supply the meanings through `bind`.
    def __add__(self, other): return operators["__add__"](self, other)
    def __radd__(self, other): return operators["__add__"](other, self)
    def __iadd__(self, other): return operators["__iadd__"](self, other)
    def __sub__(self, other): return operators["__sub__"](self, other)
    def __rsub__(self, other): return operators["__sub__"](other, self)
    def __isub__(self, other): return operators["__isub__"](self, other)
    def __mul__(self, other): return operators["__mul__"](self, other)
    def __rmul__(self, other): return operators["__mul__"](other, self)
    def __imul__(self, other): return operators["__imul__"](self, other)
    def __truediv__(self, other): return operators["__truediv__"](self, other)
    def __rtruediv__(self, other): return operators["__truediv__"](other, self)
    def __itruediv__(self, other): return operators["__itruediv__"](self, other)
    def __floordiv__(self, other): return operators["__floordiv__"](self, other)
    def __rfloordiv__(self, other): return operators["__floordiv__"](other, self)
    def __ifloordiv__(self, other): return operators["__ifloordiv__"](self, other)
    def __mod__(self, other): return operators["__mod__"](self, other)
    def __rmod__(self, other): return operators["__mod__"](other, self)
    def __imod__(self, other): return operators["__imod__"](self, other)
    def __divmod__(self, other): return self // other, self % other
    def __rdivmod__(self, other): return other // self, other % self
    def __pow__(self, other): return operators["__pow__"](self, other)
    def __rpow__(self, other): return operators["__pow__"](other, self)
    def __ipow__(self, other): return operators["__ipow__"](self, other)
    def __matmul__(self, other): return operators["__matmul__"](self, other)
    def __rmatmul__(self, other): return operators["__matmul__"](other, self)
    def __imatmul__(self, other): return operators["__imatmul__"](self, other)
    def __and__(self, other): return operators["__and__"](self, other)
    def __rand__(self, other): return operators["__and__"](other, self)
    def __iand__(self, other): return operators["__iand__"](self, other)
    def __or__(self, other): return operators["__or__"](self, other)
    def __ror__(self, other): return operators["__or__"](other, self)
    def __ior__(self, other): return operators["__ior__"](self, other)
    def __xor__(self, other): return operators["__xor__"](self, other)
    def __rxor__(self, other): return operators["__xor__"](other, self)
    def __ixor__(self, other): return operators["__ixor__"](self, other)
    def __lshift__(self, other): return operators["__lshift__"](self, other)
    def __rlshift__(self, other): return operators["__lshift__"](other, self)
    def __ilshift__(self, other): return operators["__ilshift__"](self, other)
    def __rshift__(self, other): return operators["__rshift__"](self, other)
    def __rrshift__(self, other): return operators["__rshift__"](other, self)
    def __irshift__(self, other): return operators["__irshift__"](self, other)
    def __eq__(self, other): return operators["__eq__"](self, other)
    def __ne__(self, other): return operators["__ne__"](self, other)
    def __lt__(self, other): return operators["__lt__"](self, other)
    def __le__(self, other): return operators["__le__"](self, other)
    def __gt__(self, other): return operators["__gt__"](self, other)
    def __ge__(self, other): return operators["__ge__"](self, other)
    def __neg__(self): return operators["__neg__"](self)
    def __pos__(self): return operators["__pos__"](self)
    def __abs__(self): return operators["__abs__"](self)
    def __invert__(self): return operators["__invert__"](self)
    def __getitem__(self, key): return operators["__getitem__"](self, key)
    def __setitem__(self, key, value): operators["__setitem__"](self, key, value)
    def __delitem__(self, key): raise TypeError("index: a tensor's elements cannot be deleted")
    def __contains__(self, value): return operators["__contains__"](self, value)
    def __iter__(self): return operators["__iter__"](self)
    def __bool__(self): return operators["__bool__"](self)
    def __int__(self): return operators["__int__"](self)
    def __float__(self): return operators["__float__"](self)
    def __index__(self): return operators["__index__"](self)
    def __repr__(self): return operators["__repr__"](self)


cdef Block no_memory = Block.__new__(Block)


def bind(str name, value):
    """Give Tensor a method, a property, or the meaning of an operator."""
    cdef dict attributes = <dict>(<PyTypeObject*>Tensor).tp_dict
    operators[name] = value
    if name not in attributes:
        attributes[name] = value
        PyType_Modified(Tensor)


cdef Device resolve_device(object device):
    if device is None:
        return host
    if not isinstance(device, Device):
        raise TypeError(f"device: expected one from cysinga.device, got {device!r}")
    return <Device>device


cdef int read_shape(object shape, cs_view* view) except -1:
    cdef int axis
    if type(shape) is not tuple:
        shape = (shape,) if PyIndex_Check(shape) and not getattr(shape, "ndim", 0) else tuple(shape)
    if len(<tuple>shape) > CS_MAX_DIMS:
        raise ValueError(f"a tensor has at most {CS_MAX_DIMS} dimensions, not {len(shape)}")
    view.ndim = len(<tuple>shape)
    for axis in range(view.ndim):
        try:
            view.shape[axis] = PyNumber_Index((<tuple>shape)[axis])
        except OverflowError:
            raise ValueError(f"shape {shape} is too large for any memory") from None
        except TypeError:
            raise TypeError(f"a shape is made of integers, unlike {shape}") from None
        if view.shape[axis] < 0:
            raise ValueError(f"shape {shape} has a negative length")
    return check_size(view)


cdef int check_size(const cs_view* view) except -1:
    cdef double elements = 1
    cdef int axis
    for axis in range(view.ndim):
        elements *= view.shape[axis] or 1
    if elements > MAX_ELEMENTS:
        shape = tuple([view.shape[axis] for axis in range(view.ndim)])
        raise ValueError(f"shape {shape} is too large for any memory")
    return 0


cdef inline void copy_view(cs_view* to, const cs_view* view) noexcept:
    # Assigning the struct compiles to a string instruction, whose start-up dominates small calls.
    memmove(to, view, <const char*>&view.strides[view.ndim] - <const char*>view)


cdef int attach(Tensor tensor, Block block, const cs_view* view) except -1:
    block.references += 1
    tensor.memory.references -= 1
    copy_view(&tensor.view, view)
    tensor.memory = block
    return 0


cdef Block new_block(Device device, int64_t nbytes):
    cdef Block block = Block.__new__(Block)
    block.device, block.size = device, nbytes
    block.data = device.allocate(nbytes)
    if current_observer != NULL:
        observer().allocated(block)
    return block


cdef Tensor allocate(Device device, const cs_view* shape, int dtype, bint keep_order):
    """Uninitialised and dense: row-major, or with its axes in the memory order of `shape`."""
    cdef Tensor tensor = Tensor.__new__(Tensor)
    cdef Block block
    cdef int order[CS_MAX_DIMS]
    cdef int64_t stride = 1
    cdef int place, axis
    check_size(shape)
    keep_order = keep_order and not is_contiguous(shape) and not repeats_elements(shape)
    if keep_order:
        memory_order(shape, order)
    block = new_block(device, cs_size(shape) * cs_itemsize(dtype))
    block.references = 1
    tensor.memory = block
    tensor.view.data, tensor.view.dtype, tensor.view.ndim = block.data, dtype, shape.ndim
    for place in range(shape.ndim - 1, -1, -1):
        axis = order[place] if keep_order else place
        tensor.view.shape[axis] = shape.shape[axis]
        tensor.view.strides[axis] = stride
        stride *= shape.shape[axis] or 1
    return tensor


cdef Tensor wrap(const cs_view* view, object owner, bint read_only):
    """A tensor over host memory that `owner` keeps alive."""
    cdef Tensor tensor = Tensor.__new__(Tensor)
    cdef Block block = Block.__new__(Block)
    cdef int64_t low, high
    extent(view, &low, &high)
    block.device, block.owner, block.read_only = host, owner, read_only
    block.exports = 1
    block.data = view.data + low * cs_itemsize(view.dtype)
    block.size = (high - low) * cs_itemsize(view.dtype)
    attach(tensor, block, view)
    return tensor


def empty(shape, dtype, device=None, *, bint channels_last=False):
    """An uninitialised tensor. With `channels_last`, axis 1 has the shortest stride."""
    cdef cs_view view
    cdef int axis
    read_shape(shape, &view)
    for axis in range(view.ndim):
        view.strides[axis] = 2 if axis == 1 else 2 + view.ndim - axis
    return allocate(resolve_device(device), &view, dtype_code(dtype), channels_last)


cpdef Tensor empty_like(Tensor like, dtype=None, device=None):
    """An uninitialised tensor with the same shape and order in memory."""
    if like is None:
        raise TypeError("empty_like: expected a Tensor, not None")
    cdef int code = like.view.dtype if dtype is None else dtype_code(dtype)
    place = like.memory.device if device is None else resolve_device(device)
    return allocate(place, &like.view, code, True)


cpdef Tensor alias(Tensor tensor):
    """The same elements, with no history."""
    cdef Tensor result = Tensor.__new__(Tensor)
    attach(result, tensor.memory, &tensor.view)
    return result


cpdef Tensor copy_of(Tensor source, object dtype=None, object device=None):
    """A copy with the same order in memory, and no history."""
    cdef Tensor result = empty_like(source, dtype, device)
    launch("copy", (result,), (source,))
    return result
