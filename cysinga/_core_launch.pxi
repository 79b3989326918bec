# The launch point, and the observer that can stand in front of it.

from cpython.ref cimport Py_INCREF, Py_XDECREF

from cysinga._launch cimport (
    CS_ABSENT,
    CS_FLOAT64,
    CS_INT64,
    CS_MAX_INTS,
    CS_MAX_OPERANDS,
    CS_MAX_REALS,
)


cdef extern from *:
    "static _Thread_local PyObject *cs_observer;"
    PyObject* current_observer "cs_observer"


cpdef object observer():
    """The recorder or profiler that this thread's launches go to, or None."""
    return None if current_observer == NULL else <object>current_observer


def set_observer(new):
    """Returns the previous one."""
    global current_observer
    previous = observer()
    if new is not None:
        Py_INCREF(new)
    Py_XDECREF(current_observer)
    current_observer = NULL if new is None else <PyObject*>new
    return previous


cpdef object launch(
    str kernel, tuple outputs, tuple inputs=(), tuple ints=(), tuple reals=(), object fault=None
):
    """Run a kernel on the device of its outputs.

    The caller has checked shapes and dtypes, and that no output overlaps an input that it would
    spoil. An input is a Tensor, a Python number or None. If the kernel meets a value that it
    cannot use, the exception `fault(value)` is raised: on a GPU, when the host next waits for it.
    """
    cdef cs_launch call
    cdef PyObject* held[CS_MAX_OPERANDS]
    cdef cs_view* view
    cdef Tensor tensor = <Tensor?>outputs[0]
    cdef Device device = resolve_device(tensor.memory.device)
    cdef int index, count = 0
    if current_observer != NULL:
        return observer().launch(kernel, outputs, inputs, ints, reals, fault)
    call.outputs = len(outputs)
    call.operands = call.outputs + len(inputs)
    call.faulted = False
    if call.operands > CS_MAX_OPERANDS or len(ints) > CS_MAX_INTS or len(reals) > CS_MAX_REALS:
        raise ValueError(f"{kernel}: too many arguments for one launch")
    for index in range(len(ints)):
        call.ints[index] = ints[index]
    for index in range(len(reals)):
        call.reals[index] = reals[index]
    try:
        for index in range(call.operands):
            operand = outputs[index] if index < call.outputs else inputs[index - call.outputs]
            view = &call.views[index]
            if not isinstance(operand, Tensor):
                describe_number(operand, view)
                continue
            tensor = <Tensor>operand
            if tensor.memory.device is not device:
                if kernel == "copy":
                    return outputs[0]._copy_across(tensor)
                raise ValueError(
                    f"{kernel}: the tensors are on both {device} and {tensor.device}; "
                    "move them to one device"
                )
            require_computed(tensor.memory)
            copy_view(view, &tensor.view)
            # Another thread may give the tensor a new Block while the kernel runs.
            Py_INCREF(tensor.memory)
            held[count] = <PyObject*>tensor.memory
            count += 1
            if index < call.outputs:
                tensor.memory.version[0] += 1
        if device is host:
            device.run(kernel, &call)
        else:
            device._enqueue(kernel, outputs, inputs, ints, reals, fault)
    finally:
        for index in range(count):
            Py_XDECREF(held[index])
    if call.faulted:
        raise fault(call.fault_value)


cdef inline int require_computed(Block block) except -1:
    if block.deferred:
        raise RuntimeError("graph: this tensor belongs to a step that another thread is recording")
    return 0


cdef int describe_number(object number, cs_view* view) except -1:
    view.data = NULL
    view.ndim = CS_ABSENT if number is None else 0
    view.dtype = CS_FLOAT64 if isinstance(number, float) else CS_INT64
    if view.dtype == CS_FLOAT64:
        view.real = number
    elif number is not None:
        view.integer = number
    return 0
