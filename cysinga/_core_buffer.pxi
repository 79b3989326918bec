# Python's buffer protocol: exporting a tensor's memory, and copying an array's.

from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS,
    PyBUF_C_CONTIGUOUS,
    PyBUF_F_CONTIGUOUS,
    PyBUF_FORMAT,
    PyBUF_ND,
    PyBUF_STRIDES,
    PyBUF_WRITABLE,
    PyBuffer_IsContiguous,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy

from cysinga._launch cimport CS_BFLOAT16

cdef enum:
    SMALL = 1 << 18  # bytes; a larger copy is worth the kernel's threads

cdef tuple buffer_formats = tuple(dtype.char.encode() for dtype in DTYPES)


cdef int export_buffer(Tensor tensor, Py_buffer* buffer, int flags) except -1:
    cdef int axis, ndim = tensor.view.ndim
    cdef bint read_only = (
        tensor.memory.read_only or is_tracked(tensor) or repeats_elements(&tensor.view)
    )
    if tensor.memory.device is not host:
        raise BufferError(f"the tensor is on {tensor.device}; use to_numpy")
    if tensor.view.dtype == CS_BFLOAT16:
        raise BufferError("a buffer has no format for bfloat16; use np.asarray")
    if read_only and flags & PyBUF_WRITABLE:
        raise BufferError("the tensor is read-only or requires gradients")
    if current_observer != NULL:
        observer().host_read()
    require_computed(tensor.memory)
    cdef Py_ssize_t* sizes = <Py_ssize_t*>PyMem_Malloc((2 * ndim + 1) * sizeof(Py_ssize_t))
    if sizes == NULL:
        raise MemoryError
    buffer.buf = tensor.view.data
    buffer.itemsize = cs_itemsize(tensor.view.dtype)
    buffer.len = cs_size(&tensor.view) * buffer.itemsize
    buffer.readonly = read_only
    buffer.ndim = ndim
    buffer.format = NULL
    if flags & PyBUF_FORMAT:
        buffer.format = <bytes>buffer_formats[tensor.view.dtype]
    buffer.shape, buffer.strides, buffer.suboffsets = sizes + 1, sizes + 1 + ndim, NULL
    for axis in range(ndim):
        buffer.shape[axis] = tensor.view.shape[axis]
        buffer.strides[axis] = tensor.view.strides[axis] * buffer.itemsize
    if not has_requested_order(buffer, flags):
        PyMem_Free(sizes)
        raise BufferError("the tensor is not contiguous")
    if flags & PyBUF_STRIDES != PyBUF_STRIDES:
        buffer.strides = NULL
    if not flags & PyBUF_ND:
        buffer.shape, buffer.ndim = NULL, 1
    # The buffer holds the Block itself, since the tensor may be given another one.
    Py_INCREF(tensor.memory)
    tensor.memory.references += 1
    tensor.memory.exports += not read_only
    sizes[0] = <Py_ssize_t><PyObject*>tensor.memory
    buffer.internal = sizes
    buffer.obj = tensor
    return 0


cdef void release_buffer(Py_buffer* buffer) noexcept:
    cdef PyObject* block = <PyObject*>(<Py_ssize_t*>buffer.internal)[0]
    (<Block>block).references -= 1
    if not buffer.readonly:
        (<Block>block).exports -= 1
        (<Block>block).ended_exports += 1
    Py_XDECREF(block)
    PyMem_Free(buffer.internal)


cdef bint has_requested_order(Py_buffer* buffer, int flags) noexcept:
    if flags & PyBUF_STRIDES != PyBUF_STRIDES or flags & PyBUF_C_CONTIGUOUS == PyBUF_C_CONTIGUOUS:
        return PyBuffer_IsContiguous(buffer, b"C")
    if flags & PyBUF_F_CONTIGUOUS == PyBUF_F_CONTIGUOUS:
        return PyBuffer_IsContiguous(buffer, b"F")
    if flags & PyBUF_ANY_CONTIGUOUS == PyBUF_ANY_CONTIGUOUS:
        return PyBuffer_IsContiguous(buffer, b"A")
    return True


def copy_from_array(array, Device device not None):
    """A quick `from_numpy` for a small row-major array. None for any other, or if observed."""
    cdef Py_buffer buffer
    cdef cs_view view
    cdef Tensor result = None
    code = dtype_codes.get(array.dtype) if type(array) is np.ndarray else None
    if code is None or device is not host or current_observer != NULL:
        return None
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    try:
        if buffer.len <= SMALL and buffer.ndim <= CS_MAX_DIMS:
            if PyBuffer_IsContiguous(&buffer, b"C"):
                view.ndim = buffer.ndim
                for axis in range(view.ndim):
                    view.shape[axis] = buffer.shape[axis]
                result = allocate(device, &view, code, False)
                memcpy(result.view.data, buffer.buf, buffer.len)
    finally:
        PyBuffer_Release(&buffer)
    return result
