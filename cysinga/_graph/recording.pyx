"""Replaying: check that a recording still applies, find its memory, and run its program."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t

from cysinga._core cimport (
    Block,
    Device,
    Program,
    Tensor,
    attach,
    dtype_code,
    is_tracked,
    new_block,
    observer,
    read_shape,
    wrap,
)
from cysinga._graph.snapshot cimport Snapshot
from cysinga._launch cimport CS_MAX_DIMS, cs_view
from cysinga._layout cimport same_layout

import weakref

# Every plan asks the pool for an arena as large as the largest living plan's. They then take turns
# with one block, and the pages that a small plan never touches cost nothing.
cdef object plans = weakref.WeakSet()
cdef int64_t common_arena_size = 0


@cython.final
cdef class Plan:
    """A program, and the buffers outside its arena in the order of their slots."""

    cdef Device device
    cdef Program program
    cdef readonly int64_t arena_size
    cdef readonly list buffers, steps
    cdef list sources  # for each of the buffers, its number in the recording
    cdef object __weakref__

    def __init__(self, Device device, Program program, arena_size, buffers, steps):
        global common_arena_size
        self.device, self.program, self.arena_size = device, program, arena_size
        self.buffers, self.steps = buffers, steps
        plans.add(self)
        common_arena_size = max([plan.arena_size for plan in plans])

    cdef int run(self, char** starts) except -1:
        cdef Py_ssize_t slot
        cdef Block arena = new_block(self.device, max(self.arena_size, common_arena_size))
        cdef char** slots = pointers(len(self.sources) + 1)
        profiler = observer()
        try:
            slots[0] = arena.data
            for slot in range(len(self.sources)):
                slots[slot + 1] = starts[<Py_ssize_t>self.sources[slot]]
            self.program.run(slots, None if profiler is None else profiler.stopwatch(self))
        finally:
            PyMem_Free(slots)
        return 0


cdef char** pointers(Py_ssize_t count) except NULL:
    cdef char** array = <char**>PyMem_Malloc((count + 1) * sizeof(char*))
    if array == NULL:
        raise MemoryError
    return array


@cython.final
cdef class Window:
    """A tensor to hand out."""

    cdef cs_view view
    cdef Py_ssize_t buffer
    cdef int64_t offset

    def __init__(self, place, buffer):
        self.buffer, self.offset = buffer, place.offset
        self.view.dtype = dtype_code(place.dtype)
        read_shape(place.shape, &self.view)
        for axis in range(self.view.ndim):
            self.view.strides[axis] = place.steps[axis]

    cdef Tensor open(self, list blocks, char** starts):
        cdef Tensor tensor = Tensor.__new__(Tensor)
        attach(tensor, blocks[self.buffer], &self.view)
        tensor.view.data = starts[self.buffer] + self.offset
        return tensor


@cython.final
cdef class Watched:
    """A fixed block, as it was when the step was recorded."""

    cdef Block block
    cdef uint64_t signature


@cython.final
cdef class Gradient:
    """What a step does with the .grad of one tensor."""

    cdef Tensor tensor
    cdef bint is_read
    cdef Window before, after  # None for no gradient


@cython.final
cdef class Recording:
    """Buffers are numbered, the arguments first. `blocks` holds those that outlast a replay."""

    cdef Snapshot snapshot
    cdef readonly Plan plan, preparation
    cdef dict numbers
    cdef list blocks, watched, gradients, results
    cdef list fresh, constants  # (number, size) of the buffers to allocate
    cdef list written, weights  # numbers; and the blocks that the constants come from
    cdef set fixed_blocks, written_blocks
    cdef bint writes_given
    cdef object prepared_at

    def __init__(
        self, snapshot, Plan plan, Plan preparation, arguments, gradients, results, signatures, written
    ):
        cdef Watched watched
        cdef Gradient use
        self.snapshot, self.plan, self.preparation = snapshot, plan, preparation
        self.numbers = {buffer: number for number, buffer in enumerate(arguments)}
        self.results = [self.window(place) for place in results]
        self.gradients, self.watched, self.weights = [], [], []
        for tensor, is_read, before, after in gradients:
            use = Gradient()
            use.tensor, use.is_read = tensor, is_read
            use.before, use.after = self.window(before), self.window(after)
            self.gradients.append(use)
        for block, signature in signatures.items():
            watched = Watched()
            watched.block, watched.signature = block, signature
            self.watched.append(watched)
        plan.sources = [self.number(buffer) for buffer in plan.buffers]
        if preparation is not None:
            preparation.sources = [self.number(buffer) for buffer in preparation.buffers]
            self.weights = [b.block for b in preparation.buffers if b.role == "fixed"]

        numbered = self.numbers.items()
        self.blocks = [buffer.block for buffer in self.numbers]
        self.fresh = [(number, b.size) for b, number in numbered if b.role == "result"]
        self.constants = [(number, b.size) for b, number in numbered if b.role == "constant"]
        self.written = [n for b, n in numbered if b in written and b.role in ("fixed", "given")]
        self.fixed_blocks = set(signatures)
        self.written_blocks = {buffer.block for buffer in written if buffer.role == "fixed"}
        self.writes_given = not written.isdisjoint(arguments)

    cdef Py_ssize_t number(self, buffer) except -1:
        return self.numbers.setdefault(buffer, len(self.numbers))

    cdef Window window(self, place):
        return None if place is None else Window(place, self.number(place.buffer))

    def applies(self):
        """Whether all that the recording took for granted is still so."""
        cdef Watched watched
        cdef Gradient use
        cdef Tensor gradient
        for watched in self.watched:
            if watched.block.signature != watched.signature:
                return False
        for use in self.gradients:
            gradient = use.tensor.gradient
            if not use.is_read or (gradient is None and use.before is None):
                continue
            if gradient is None or use.before is None or gradient.memory.references > 1:
                return False
            if not same_layout(&gradient.view, &use.before.view):
                return False
        return self.snapshot.holds()

    def can_take(self, list arguments):
        """Whether the arguments are as separate from other memory as the passes assumed."""
        cdef Tensor argument
        for argument in arguments:
            if argument.memory in self.written_blocks:
                return False
        if self.writes_given:
            blocks = {argument.memory for argument in arguments if not argument.memory.read_only}
            return len(blocks) == len(arguments) and self.fixed_blocks.isdisjoint(blocks)
        return True

    def replay(self, list arguments):
        """Returns the result tensors."""
        cdef char** starts = pointers(len(self.blocks))
        try:
            return self.run(arguments, starts)
        finally:
            PyMem_Free(starts)

    cdef list run(self, list arguments, char** starts):
        cdef Gradient use
        cdef Window window
        cdef Py_ssize_t number
        cdef list blocks = self.prepared_blocks(starts)
        for use in self.gradients:
            if not use.is_read:
                use.tensor.gradient = None  # first, so that the new one can have its memory
        for number, size in self.fresh:
            blocks[number] = new_block(self.plan.device, size)
        find_starts(blocks, starts)
        for number in range(len(arguments)):
            give(arguments[number], number, blocks, starts)
        for use in self.gradients:
            if use.before is not None:
                give(use.tensor.gradient, use.before.buffer, blocks, starts)
        for number in self.written:
            (<Block>blocks[number]).version += 1

        self.plan.run(starts)

        for use in self.gradients:
            if use.after is None:
                use.tensor.gradient = None
            elif use.before is None or use.before.buffer != use.after.buffer:
                use.tensor.gradient = use.after.open(blocks, starts)
        return [window.open(blocks, starts) for window in self.results]

    cdef list prepared_blocks(self, char** starts):
        """A copy of `blocks`, with constants that reflect the weights as they are now."""
        cdef Block weight
        cdef uint64_t changes = 0
        cdef bint lent = False
        for weight in self.weights:
            changes += weight.version + weight.loans
            lent |= weight.lenders > 0
        if self.preparation is not None and (lent or changes != self.prepared_at):
            blocks = list(self.blocks)  # into new memory: another thread may be using the old
            for number, size in self.constants:
                blocks[number] = new_block(self.plan.device, size)
            find_starts(blocks, starts)
            self.preparation.run(starts)
            self.blocks, self.prepared_at = blocks, changes
        return list(self.blocks)


cdef void find_starts(list blocks, char** starts) noexcept:
    cdef Py_ssize_t number
    for number in range(len(blocks)):
        starts[number] = NULL if blocks[number] is None else (<Block>blocks[number]).data


cdef int give(Tensor tensor, Py_ssize_t number, list blocks, char** starts) except -1:
    blocks[number], starts[number] = tensor.memory, tensor.view.data
    return 0


def stand_in(Tensor argument not None):
    """The same elements under a Block of their own, so that the recorder can tell an argument from
    the same tensor reached in another way."""
    return wrap(&argument.view, argument.memory, argument.memory.read_only)


def describe(value, list tensors):
    """A hashable outline of nested arguments or results. Their tensors are added to `tensors`.

    A tensor that wants gradients is state, like a parameter, and counts by its identity.
    """
    cdef int64_t numbers[2 * CS_MAX_DIMS + 1]
    cdef const cs_view* view
    cdef int axis
    if isinstance(value, Tensor) and not is_tracked(<Tensor>value):
        view = &(<Tensor>value).view
        numbers[0] = view.dtype
        for axis in range(view.ndim):
            numbers[1 + 2 * axis], numbers[2 + 2 * axis] = view.shape[axis], view.strides[axis]
        tensors.append(value)
        return PyBytes_FromStringAndSize(<char*>numbers, (1 + 2 * view.ndim) * sizeof(int64_t))
    kind = type(value)
    if isinstance(value, tuple) or kind is list:
        return kind, tuple([describe(part, tensors) for part in value])
    if kind is dict:
        return kind, tuple([(key, describe(part, tensors)) for key, part in value.items()])
    if value is None or kind in (int, bool, str):
        return kind, value
    if kind is float:
        return kind, value.hex()
    return id(value)


cpdef object map_leaves(object function, object value):
    """The same nest of tuples, lists and dicts, with `function` applied to what is in them."""
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(function, part) for key, part in value.items()}
    if kind is list or isinstance(value, tuple):
        parts = [map_leaves(function, part) for part in value]
        return parts if kind is list else tuple.__new__(kind, parts)
    return function(value)


def rebuild(template, tensors):
    """`template` with each tensor that `describe` would list replaced from an iterator."""

    def replace(leaf):
        return next(tensors) if isinstance(leaf, Tensor) and not is_tracked(<Tensor>leaf) else leaf

    return map_leaves(replace, template)
