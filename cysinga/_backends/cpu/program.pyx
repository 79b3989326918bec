"""A recording as the CPU runs it: an array of launches with their kernels already chosen."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cysinga._core cimport Program, describe_number, dtype_code, read_shape
from cysinga._backends.cpu.blas_threads cimport hold_blas, release_blas
from cysinga._backends.cpu.runtime cimport (
    CS_CALLS_BLAS,
    CS_FLUSHES_DENORMALS,
    CS_MOST_COLD,
    CS_MOST_FOLLOWERS,
    CS_NOT_LOCAL,
    choose_kernel,
    cs_block_rows,
    cs_follower,
    cs_followers,
    cs_kernel,
    cs_rows,
    execute,
    execute_with,
)
from cysinga._launch cimport CS_MAX_OPERANDS, cs_launch, cs_round_up, cs_size, cs_view

from time import perf_counter

from cysinga._backends.cpu.runtime import row_numbers

cdef enum:
    NO_SLOT = -1
    STRETCH = 1 << 23  # elements between two looks for Ctrl-C
    LARGEST_BLOCK = 1 << 17  # elements. A larger one would not stay in cache


cdef struct Address:
    int slot
    int64_t offset


# What a leader's instruction knows of its followers. The offsets are in the arena.
cdef struct Group:
    Py_ssize_t first, count  # of their instructions, which come after all the others
    int64_t size, block_size, finished_offset, scratch_offset, scratch_stride
    Address cold[CS_MOST_COLD]


cdef struct Instruction:
    const cs_kernel* kernel  # NULL for a call to Python
    Py_ssize_t stretch_end  # from here to there, the instructions run in one go
    bint calls_blas
    Address operands[CS_MAX_OPERANDS]
    int64_t locals[CS_MAX_OPERANDS]
    int64_t workspace_offset
    Group followers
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


cdef cs_rows rows_of(const cs_kernel* kernel, const cs_launch* launch) noexcept:
    return cs_rows(0, 0, 0) if kernel.blockwise == NULL else kernel.blockwise.rows(launch)


def row_length_of(node):
    cdef cs_launch launch
    cdef int64_t workspace
    cdef cs_rows shape = rows_of(describe_node(node, &launch, &workspace), &launch)
    if shape.sets != 1 or shape.width == 1:  # then a value for each row would look like the rows
        return None
    cdef int64_t rows = cs_block_rows(shape)
    return shape.width if rows < shape.rows and rows * shape.width <= LARGEST_BLOCK else None


cdef int64_t lay_out(node, Instruction* leader, Instruction* followers, int64_t start) except -1:
    """Describe a node and its followers, with workspaces from `start` on. Returns their end."""
    cdef Group* group = &leader.followers
    cdef Instruction* instruction
    cdef int64_t workspace, end = start
    cdef cs_rows shape, widest = cs_rows(0, 0, -1)
    group.count = len(node.followers)
    if group.count >= CS_MOST_FOLLOWERS:
        raise ValueError(f"{node.kernel}: {group.count} followers are too many")
    for number, stage in enumerate(node.stages):
        instruction = &followers[<int>number - 1] if number else leader
        instruction.kernel = describe_node(stage, &instruction.launch, &workspace)
        instruction.workspace_offset, end = end, end + cs_round_up(workspace, 64)
        if number or group.count and instruction.kernel.blockwise != NULL:
            shape = rows_of(instruction.kernel, &instruction.launch)
            widest = shape if shape.width > widest.width else widest
    if not group.count:
        return end
    group.size = widest.rows * max(widest.width, 1)
    group.block_size = cs_block_rows(widest) * max(widest.width, 1)
    group.finished_offset, group.scratch_stride = end, 0
    group.scratch_offset = end + cs_round_up(8 * (group.size // group.block_size + 1), 64)
    places = {}
    for number, stage in enumerate(node.stages):
        instruction = &followers[<int>number - 1] if number else leader
        for index, operand in enumerate(stage.outputs + stage.inputs):
            instruction.locals[index] = CS_NOT_LOCAL
            if is_local(operand):
                if operand.buffer not in places:
                    places[operand.buffer] = group.scratch_stride
                    workspace = group.block_size * operand.dtype.itemsize
                    group.scratch_stride += cs_round_up(workspace, 64)
                instruction.locals[index] = places[operand.buffer]
    return group.scratch_offset + leader.launch.threads * group.scratch_stride


cdef bint is_local(operand) except -1:
    return isinstance(operand, tuple) and bool(operand.buffer) and operand.buffer.role == "local"


cdef bint has_address(operand) except -1:
    return isinstance(operand, tuple) and bool(operand.buffer) and not is_local(operand)


def workspace_of(node):
    cdef Instruction* instructions = new_instructions(len(node.stages))
    try:
        return lay_out(node, instructions, instructions + 1, 0)
    except TypeError:
        return None
    finally:
        PyMem_Free(instructions)


cdef Address address_of(operand, dict addresses) except *:
    if not has_address(operand):
        return Address(NO_SLOT, 0)
    slot, start = addresses[operand.buffer]
    return Address(slot, start + operand.offset)


cdef int find_cold_operands(node, Group* group, dict addresses) except -1:
    """The tensors that only the followers bring into the cache."""
    output = node.outputs[0]
    warm, cold = {addresses.get(output.buffer)}, []
    for follower in node.followers:
        for x in follower.inputs + follower.outputs:
            if has_address(x) and x.is_whole and x.nbytes == output.nbytes:
                cold += [] if addresses[x.buffer] in warm else [x]
                warm.add(addresses[x.buffer])
    for index in range(CS_MOST_COLD):
        group.cold[index] = address_of(cold[index] if index < len(cold) else None, addresses)
    return 0


cdef Instruction* new_instructions(Py_ssize_t count) except NULL:
    cdef Instruction* instructions = <Instruction*>PyMem_Malloc(count * sizeof(Instruction) + 1)
    if instructions == NULL:
        raise MemoryError
    return instructions


cdef inline void find_memory(Instruction* instruction, char** slots) noexcept nogil:
    cdef cs_launch* launch = &instruction.launch
    cdef Address* address
    cdef int index
    for index in range(launch.operands):
        address = &instruction.operands[index]
        if address.slot != NO_SLOT:
            launch.views[index].data = slots[address.slot] + address.offset
    launch.workspace, launch.faulted = slots[0] + instruction.workspace_offset, False


cdef void run_group(Instruction* leader, Instruction* instructions, char** slots) noexcept nogil:
    """A leader that works in blocks itself is just the first of the followers."""
    cdef Group* group = &leader.followers
    cdef bint follows = leader.kernel.blockwise != NULL
    cdef cs_followers all
    cdef Instruction* one
    cdef int index
    all.count, all.size, all.block_size = group.count + follows, group.size, group.block_size
    all.output = <const float*>leader.launch.views[0].data
    all.finished = <int64_t*>(slots[0] + group.finished_offset)
    all.scratch, all.scratch_stride = slots[0] + group.scratch_offset, group.scratch_stride
    for index in range(CS_MOST_COLD):
        all.cold[index] = NULL
        if group.cold[index].slot != NO_SLOT:
            all.cold[index] = <float*>(slots[group.cold[index].slot] + group.cold[index].offset)
    for index in range(all.count):
        one = leader if index < follows else &instructions[group.first + index - follows]
        find_memory(one, slots)
        all.list[index] = cs_follower(
            one.kernel.blockwise,
            &one.launch,
            &one.locals[0],
            one.kernel.flags & CS_FLUSHES_DENORMALS,
        )
    execute_with(NULL if follows else leader.kernel, &leader.launch, &all)


cdef Py_ssize_t run_stretch(
    Instruction* instructions, Py_ssize_t start, Py_ssize_t end, char** slots, bint one_thread
) noexcept nogil:
    """Returns where it stopped: `end`, or the instruction that faulted."""
    cdef Instruction* instruction
    cdef Py_ssize_t position
    for position in range(start, end):
        instruction = &instructions[position]
        find_memory(instruction, slots)
        if one_thread and instruction.kernel.flags & CS_CALLS_BLAS:
            instruction.launch.threads = 1
        if instruction.followers.count:
            run_group(instruction, instructions, slots)
        else:
            execute(instruction.kernel, &instruction.launch)
        if instruction.launch.faulted:
            return position
    return end


@cython.final
cdef class CpuProgram(Program):
    cdef Instruction* instructions
    cdef Py_ssize_t count  # with the followers
    cdef list nodes
    cdef bint busy

    def __init__(self, list nodes, dict addresses):
        cdef Instruction* leader
        cdef Instruction* instruction
        self.nodes, self.count = nodes, len(nodes)
        self.instructions = new_instructions(sum([len(node.stages) for node in nodes]))
        for position, node in enumerate(nodes):
            leader = &self.instructions[<Py_ssize_t>position]
            leader.kernel = NULL
            if node.host:
                continue
            lay_out(node, leader, self.instructions + self.count, addresses[node][1])
            leader.followers.first = self.count
            for number, stage in enumerate(node.stages):
                instruction = &self.instructions[self.count + <int>number - 1] if number else leader
                for index, operand in enumerate(stage.outputs + stage.inputs):
                    instruction.operands[index] = address_of(operand, addresses)
            if node.followers:
                find_cold_operands(node, &leader.followers, addresses)
                self.count += len(node.followers)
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
            instructions = new_instructions(self.count)
            memcpy(instructions, self.instructions, self.count * sizeof(Instruction))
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
