"""A recording as the CPU runs it: an array of launches with their kernels already chosen."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cysinga._core cimport Program, describe_number, dtype_code, read_shape
from cysinga._backends.cpu.blas_threads cimport hold_blas, release_blas
from cysinga._backends.cpu.runtime cimport CS_CALLS_BLAS, choose_kernel, cs_kernel, execute
from cysinga._launch cimport CS_MAX_OPERANDS, cs_launch, cs_size, cs_view

from time import perf_counter

from cysinga._backends.cpu.runtime import row_numbers

cdef enum:
    NO_SLOT = -1
    STRETCH = 1 << 23  # elements between two looks for Ctrl-C


cdef struct Instruction:
    const cs_kernel* kernel  # NULL for a call to Python
    Py_ssize_t stretch_end  # from here to there, the instructions run in one go
    bint calls_blas
    int slots[CS_MAX_OPERANDS]
    int64_t offsets[CS_MAX_OPERANDS]
    int64_t workspace_offset
    cs_launch launch


cdef dict rows = row_numbers()


cdef const cs_kernel* describe_node(node, cs_launch* launch, int64_t* workspace) except NULL:
    cdef cs_view* view
    ints = node.ints
    if node.chain:
        ints += (len(node.chain),)
        for row, values in node.chain:
            ints += (rows[row] + sum([1 + v << 16 + 8 * i for i, v in enumerate(values)]),)
    launch.outputs, launch.operands = len(node.outputs), len(node.outputs) + len(node.inputs)
    for index, number in enumerate(ints):
        launch.ints[index] = number
    for index, number in enumerate(node.reals):
        launch.reals[index] = number
    for index, operand in enumerate(node.outputs + node.inputs):
        view = &launch.views[<int>index]
        if not isinstance(operand, tuple):
            describe_number(operand, view)
            continue
        view.data = <char*>view  # any address will do for now
        view.dtype = dtype_code(operand.dtype)
        read_shape(operand.shape, view)
        for axis in range(view.ndim):
            view.strides[axis] = operand.strides[axis]
    return choose_kernel(node.kernel, launch, workspace)


def workspace_of(node):
    cdef cs_launch launch
    cdef int64_t workspace
    try:
        describe_node(node, &launch, &workspace)
    except TypeError:
        return None
    return workspace


cdef Instruction* new_instructions(Py_ssize_t count) except NULL:
    cdef Instruction* instructions = <Instruction*>PyMem_Malloc(count * sizeof(Instruction) + 1)
    if instructions == NULL:
        raise MemoryError
    return instructions


cdef Py_ssize_t run_stretch(
    Instruction* instructions, Py_ssize_t start, Py_ssize_t end, char** slots, bint one_thread
) noexcept nogil:
    """Returns where it stopped: `end`, or the instruction that faulted."""
    cdef Instruction* instruction
    cdef cs_launch* launch
    cdef Py_ssize_t position
    cdef int index, slot
    for position in range(start, end):
        instruction = &instructions[position]
        launch = &instruction.launch
        for index in range(launch.operands):
            slot = instruction.slots[index]
            if slot != NO_SLOT:
                launch.views[index].data = slots[slot] + instruction.offsets[index]
        launch.workspace, launch.faulted = slots[0] + instruction.workspace_offset, False
        if one_thread and instruction.kernel.flags & CS_CALLS_BLAS:
            launch.threads = 1
        execute(instruction.kernel, launch)
        if launch.faulted:
            return position
    return end


@cython.final
cdef class CpuProgram(Program):
    cdef Instruction* instructions
    cdef list nodes
    cdef bint busy

    def __init__(self, list nodes, dict addresses):
        cdef Instruction* instruction
        cdef int64_t workspace
        self.nodes, self.instructions = nodes, new_instructions(len(nodes))
        for position, node in enumerate(nodes):
            instruction = &self.instructions[<Py_ssize_t>position]
            instruction.kernel = NULL
            if node.host:
                continue
            instruction.kernel = describe_node(node, &instruction.launch, &workspace)
            instruction.workspace_offset = addresses[node][1]
            for index, operand in enumerate(node.outputs + node.inputs):
                instruction.slots[index] = NO_SLOT
                if isinstance(operand, tuple) and operand.buffer is not None:
                    instruction.slots[index], start = addresses[operand.buffer]
                    instruction.offsets[index] = start + operand.offset
        self.mark_stretches()

    def __dealloc__(self):
        PyMem_Free(self.instructions)

    cdef void mark_stretches(self) noexcept:
        cdef Instruction* instruction
        cdef Py_ssize_t position, end = len(self.nodes)
        cdef int64_t elements = 0
        cdef bint calls_blas = False
        for position in range(len(self.nodes) - 1, -1, -1):
            instruction = &self.instructions[position]
            if instruction.kernel == NULL or elements > STRETCH:
                end, elements, calls_blas = position + (instruction.kernel != NULL), 0, False
            if instruction.kernel != NULL:
                elements += cs_size(instruction.launch.views)
                calls_blas |= instruction.kernel.flags & CS_CALLS_BLAS != 0
            instruction.stretch_end, instruction.calls_blas = end, calls_blas

    cdef int run(self, char** slots, object stopwatch) except -1:
        # Running writes addresses into the instructions, so a second thread needs its own.
        cdef Instruction* instructions = self.instructions
        if self.busy:
            instructions = new_instructions(len(self.nodes))
            memcpy(instructions, self.instructions, len(self.nodes) * sizeof(Instruction))
        self.busy = True
        try:
            return self.run_all(instructions, slots, stopwatch)
        finally:
            if instructions == self.instructions:
                self.busy = False
            else:
                PyMem_Free(instructions)

    cdef int run_all(self, Instruction* instructions, char** slots, object stopwatch) except -1:
        cdef Py_ssize_t position = 0, end, reached
        cdef bint calls_blas
        while position < len(self.nodes):
            if instructions[position].kernel == NULL:
                self.nodes[position].host()
                position += 1
                continue
            end, calls_blas = instructions[position].stretch_end, instructions[position].calls_blas
            if stopwatch is not None:
                end, started = position + 1, perf_counter()
            if calls_blas and not hold_blas():
                reached = run_stretch(instructions, position, end, slots, True)
            else:
                with nogil:
                    reached = run_stretch(instructions, position, end, slots, False)
            if calls_blas:
                release_blas()
            if stopwatch is not None:
                stopwatch(self.nodes[position], started, perf_counter())
            if reached < end:
                raise self.nodes[reached].fault(instructions[reached].launch.fault_value)
            position = end
            if position < len(self.nodes):
                PyErr_CheckSignals()
        return 0
