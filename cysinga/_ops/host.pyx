"""Sharing memory with other libraries: arrays coming in, and DLPack both ways."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.pycapsule cimport (
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from cysinga._core cimport Device, Tensor, alias, dtype_code, is_tracked, read_shape, wrap
from cysinga._launch cimport cs_itemsize, cs_size, cs_view
from cysinga._layout cimport repeats_elements

from cysinga._core import DTYPES
from cysinga._dtypes import TABLE


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

# The structures of the DLPack 1.0 ABI.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t kind, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Unversioned:
    DLTensor tensor
    void* manager
    void (*deleter)(Unversioned*) noexcept nogil

cdef struct Versioned:
    uint32_t major, minor
    void* manager
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor

cdef enum:
    DL_READ_ONLY = 1
    DL_COPIED = 2

cdef dict dl_dtypes = {(row.dlpack, 8 * row.size): dtype for row, dtype in zip(TABLE, DTYPES)}


def borrow(array):
    """A tensor over the memory of an aligned NumPy array in native byte order."""
    cdef Py_buffer buffer
    cdef cs_view view
    view.dtype = dtype_code(array.dtype)
    read_shape(array.shape, &view)
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    view.data = <char*>buffer.buf
    for axis in range(view.ndim):
        view.strides[axis] = buffer.strides[axis] // buffer.itemsize
    PyBuffer_Release(&buffer)
    return wrap(&view, array, buffer.readonly)


def borrow_at(size_t address, dtype, shape, strides, owner, bint read_only, Device device not None):
    """A tensor over a device's memory, which `owner` keeps alive. No `strides` means row-major."""
    cdef cs_view view
    cdef int64_t stride = 1
    cdef int axis
    view.dtype = dtype_code(dtype)
    read_shape(shape, &view)
    for axis in range(view.ndim - 1, -1, -1):
        view.strides[axis] = stride if strides is None else strides[axis]
        stride *= view.shape[axis]
    # A NULL address would mean "a number" to the kernels, so an empty tensor gets another.
    view.data = <char*>address if cs_size(&view) else <char*><void*>owner
    if <size_t>view.data % cs_itemsize(view.dtype):
        raise BufferError("from_dlpack: the memory is not aligned to its elements; copy it first")
    cdef Tensor tensor = wrap(&view, owner, read_only)
    tensor.memory.device = device
    return tensor


def is_read_only(Tensor tensor not None):
    return tensor.memory.read_only or is_tracked(tensor) or repeats_elements(&tensor.view)


cdef void let_go(void* managed, void* manager) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            (<Tensor>manager).memory.exports -= 1
            (<Tensor>manager).memory.ended_exports += 1
            Py_XDECREF(<PyObject*>manager)
    free(managed)


cdef void delete_unversioned(Unversioned* managed) noexcept nogil:
    let_go(managed, managed.manager)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    let_go(managed, managed.manager)


cdef void delete_if_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_unversioned(<Unversioned*>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def to_capsule(Tensor tensor not None, tuple place, bint versioned, bint copied):
    cdef Tensor held = alias(tensor)  # its shape and strides never change, so they can be shared
    cdef cs_view* view = &held.view
    cdef DLTensor described = DLTensor(
        view.data, place[0], place[1], view.ndim, TABLE[view.dtype].dlpack,
        8 * cs_itemsize(view.dtype), 1, &view.shape[0], &view.strides[0], 0,
    )
    cdef bint read_only = is_read_only(tensor)
    if read_only and not versioned:
        raise BufferError(
            "__dlpack__: the tensor is read-only or requires gradients, which DLPack before "
            "version 1 cannot say; use detach() or clone()"
        )
    cdef void* managed = calloc(1, sizeof(Versioned))
    if managed == NULL:
        raise MemoryError
    Py_INCREF(held)
    held.memory.exports += 1
    if versioned:
        (<Versioned*>managed)[0] = Versioned(
            1, 0, <void*>held, delete_versioned, read_only * DL_READ_ONLY + copied * DL_COPIED,
            described,
        )
        return PyCapsule_New(managed, "dltensor_versioned", delete_if_unused)
    (<Unversioned*>managed)[0] = Unversioned(described, <void*>held, delete_unversioned)
    return PyCapsule_New(managed, "dltensor", delete_if_unused)


@cython.final
cdef class Imported:
    """Another library's tensor, which it gets back when the last view of it goes."""

    cdef Unversioned* unversioned
    cdef Versioned* versioned

    def __dealloc__(self):
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        if self.unversioned != NULL and self.unversioned.deleter != NULL:
            self.unversioned.deleter(self.unversioned)


def from_capsule(capsule, device_at):
    """`device_at` gives the Device for DLPack's (type, number)."""
    cdef Imported imported = Imported()
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        imported.versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        if imported.versioned.major != 1:
            raise BufferError(f"from_dlpack: DLPack version {imported.versioned.major} is unknown")
        read_only = imported.versioned.flags & DL_READ_ONLY
        return wrap_described(&imported.versioned.tensor, imported, read_only, device_at)
    if not PyCapsule_IsValid(capsule, "dltensor"):
        raise BufferError("from_dlpack: __dlpack__ did not return an unused DLPack capsule")
    imported.unversioned = <Unversioned*>PyCapsule_GetPointer(capsule, "dltensor")
    PyCapsule_SetName(capsule, "used_dltensor")
    return wrap_described(&imported.unversioned.tensor, imported, False, device_at)


cdef Tensor wrap_described(const DLTensor* described, Imported imported, bint read_only, device_at):
    device = device_at((described.device_type, described.device_id))
    dtype = dl_dtypes.get((described.kind, described.bits))
    if dtype is None or described.lanes != 1:
        raise TypeError(
            f"from_dlpack: no dtype here has {described.bits} bits and DLPack's type code "
            f"{described.kind}"
        )
    shape = [described.shape[axis] for axis in range(described.ndim)]
    cdef int64_t size = dtype.itemsize
    strides = None
    if described.strides != NULL:
        # CuPy divides a negative stride as if unsigned. In bytes, it wraps round to the true one.
        strides = [
            <int64_t>(<uint64_t>described.strides[axis] * size) // size
            for axis in range(described.ndim)
        ]
    address = <size_t>described.data + described.byte_offset
    return borrow_at(address, dtype, shape, strides, imported, read_only, device)
