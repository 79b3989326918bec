"""Replaying: check that a recording still applies, find its memory, and run its program."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t

from cysinga._engine.autograd cimport is_grad_enabled
from cysinga._engine.op cimport autocast_dtype
from cysinga._core cimport (
    Block,
    Device,
    Program,
    Tensor,
    attach,
    blocks_overlap,
    gradient_of,
    dtype_code,
    new_block,
    observer,
    read_shape,
    set_gradient,
    wrap,
)
from cysinga._engine.pytree cimport describe, rebuild
from cysinga._launch cimport cs_view
from cysinga._layout cimport same_layout

import functools
import os
import weakref

from cysinga._graph.nodes import Buffer

cdef object ARENA = Buffer("temporary", 0)
cdef bint enabled = os.environ.get("CYSINGA_GRAPH") != "0"
cdef tuple settings = (0, "highest")  # how often they have changed, and the precision

# Every plan asks the pool for an arena as large as the largest living plan's. They then take turns
# with one block, and the pages that a small plan never touches cost nothing.
cdef object plans = set()  # of weak references
cdef int64_t common_arena_size = -1  # until it is worked out afresh

# Weak references to the tensors whose gradients may be in an arena, and the bytes of those.
# Only one arena is held so.
cdef list arena_holders = []
cdef int64_t held_bytes = 0

cdef object packed_matrices = weakref.WeakValueDictionary()
# Recordings whose constants are nearly all shared cost little, as for sentences of many lengths.
cdef Py_ssize_t MOST_LIGHT_RECORDINGS = 128


@cython.final
cdef class Plan:
    """A program, and the buffers outside its arena in the order of their slots."""

    cdef readonly Device device
    cdef Program program
    cdef readonly int64_t arena_size
    cdef readonly list buffers, nodes
    cdef dict kept  # the offsets of temporaries that are still there at the end
    cdef list sources  # for each of the buffers, its number in the recording
    cdef object __weakref__

    def __init__(self, Device device, Program program, arena_size, buffers, nodes, kept):
        global common_arena_size
        self.device, self.program, self.arena_size = device, program, arena_size
        self.buffers, self.nodes, self.kept = buffers, nodes, kept
        plans.add(weakref.ref(self, plans.discard))
        common_arena_size = -1

    def __dealloc__(self):
        global common_arena_size
        common_arena_size = -1

    cdef Block run(self, char** starts):
        """Returns the arena."""
        global common_arena_size
        cdef Py_ssize_t slot
        if common_arena_size < 0:
            living = [reference() for reference in plans.copy()]
            common_arena_size = max([plan.arena_size for plan in living if plan is not None])
        cdef Block arena = new_block(self.device, self.arena_size and common_arena_size)
        cdef char** slots = pointers(len(self.sources) + 1)
        profiler = observer()
        try:
            slots[0] = arena.data
            for slot in range(len(self.sources)):
                slots[slot + 1] = starts[<Py_ssize_t>self.sources[slot]]
            self.program.run(slots, None if profiler is None else profiler.stopwatch(self))
        finally:
            PyMem_Free(slots)
        return arena


cdef char** pointers(Py_ssize_t count) except NULL:
    cdef char** array = <char**>PyMem_Malloc((count + 1) * sizeof(char*))
    if array == NULL:
        raise MemoryError
    return array


@cython.final
cdef class OutputView:
    """A tensor to hand out."""

    cdef cs_view view
    cdef Py_ssize_t buffer
    cdef int64_t offset

    def __init__(self, view, buffer):
        self.buffer, self.offset = buffer, view.offset
        self.view.dtype = dtype_code(view.dtype)
        read_shape(view.shape, &self.view)
        for axis in range(self.view.ndim):
            self.view.strides[axis] = view.strides[axis]

    cdef Tensor open(self, list blocks, char** starts):
        cdef Tensor tensor = Tensor.__new__(Tensor)
        attach(tensor, blocks[self.buffer], &self.view)
        tensor.view.data = starts[self.buffer] + self.offset
        return tensor


@cython.final
cdef class BlockGuard:
    """A fixed block, as it was when the step was recorded."""

    cdef Block block
    cdef uint64_t signature


@cython.final
cdef class Gradient:
    """What a step does with the .grad of one tensor."""

    cdef Tensor tensor
    cdef bint is_read, stays
    cdef OutputView before, after  # None for no gradient
    cdef object make
    cdef list parts


@cython.final
cdef class Packed:
    """The latest packing of a weight matrix, for all the recordings that multiply by it."""

    cdef Block block
    cdef object __weakref__


cdef dict shared_packings(Plan preparation):
    """By the buffer that each stands for."""
    cdef dict found = {}
    for node in () if preparation is None else preparation.nodes:
        if node.kernel == "matmul_prepare":
            source, packing = node.inputs[0], node.outputs[0].buffer
            if source.buffer.role == "fixed" and packing.role == "constant":
                key = settings, source.buffer.block, source[1:], packing.size
                found[packing] = packed_matrices.setdefault(key, Packed())
    return found


@cython.final
cdef class Recording:
    """Buffers are numbered, the arguments first. `blocks` holds those that outlast a replay."""

    cdef readonly Plan plan, preparation
    cdef dict numbers
    cdef list blocks, watched, gradients, results
    cdef list fresh, constants  # (number, size) of the buffers to allocate
    cdef list written, weights  # numbers; and the blocks that the constants come from
    cdef list written_blocks
    cdef list writes_given  # a flag for each argument, and then for each gradient that is read
    cdef list packings  # (number, Packed) of the constants that are shared
    cdef list holders
    cdef int64_t kept_bytes
    cdef bint is_light
    cdef object prepared_at

    def __init__(
        self, Plan plan, Plan preparation, arguments, gradients, results, signatures, written
    ):
        cdef BlockGuard watched
        cdef Gradient use
        self.plan, self.preparation = plan, preparation
        self.numbers = {buffer: number for number, buffer in enumerate(arguments)}
        self.results = [self.output_view(view) for view in results]
        self.gradients, self.watched, self.weights = [], [], []
        self.holders, self.kept_bytes = [], sum([buffer.size for buffer in plan.kept])
        for each in gradients:
            use = Gradient()
            use.tensor, use.is_read = each.tensor, each.is_read
            use.stays = each.before == each.after
            use.before, use.after = self.output_view(each.before), self.output_view(each.after)
            use.make, use.parts = each.make, [self.output_view(view) for view in each.parts]
            if each.parts and each.parts[0].buffer in plan.kept:
                self.holders.append(weakref.ref(each.tensor))
            self.gradients.append(use)
        for block, signature in signatures.items():
            watched = BlockGuard()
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
        shared = shared_packings(preparation)
        self.packings = [(self.numbers[buffer], packed) for buffer, packed in shared.items()]
        shared_size = sum([buffer.size for buffer in shared])
        self.is_light = 16 * (sum([size for _, size in self.constants]) - shared_size) < shared_size
        self.written = [n for b, n in numbered if b in written and b.role in ("fixed", "given")]
        self.written_blocks = [buffer.block for buffer in written if buffer.role == "fixed"]
        given = arguments + [each.before.buffer for each in gradients if each.before]
        self.writes_given = [buffer in written for buffer in given]

    cdef Py_ssize_t number(self, buffer) except -1:
        return self.numbers.setdefault(buffer, len(self.numbers))

    cdef OutputView output_view(self, view):
        if view is None:
            return None
        if view.buffer in self.plan.kept:
            return OutputView(view._replace(offset=self.plan.kept[view.buffer]), self.number(ARENA))
        return OutputView(view, self.number(view.buffer))

    cdef bint applies(self) except -1:
        """Whether all that the recording took for granted is still so."""
        cdef BlockGuard watched
        cdef Gradient use
        cdef Tensor gradient
        for watched in self.watched:
            if watched.block.signature != watched.signature:
                return False
        for use in self.gradients:
            if not use.is_read:
                continue
            gradient = gradient_of(use.tensor)
            if gradient is None and use.before is None:
                continue
            if gradient is None or use.before is None or gradient.memory.references > 1:
                return False
            if not same_layout(&gradient.view, &use.before.view):
                return False
        return True

    cdef bint can_take(self, list arguments) except -1:
        """Whether what is given is as separate from other memory as the passes assumed."""
        cdef Gradient use
        cdef BlockGuard watched
        cdef Block block
        cdef Py_ssize_t number, other
        cdef list given = [(<Tensor>argument).memory for argument in arguments]
        given += [use.tensor.gradient.memory for use in self.gradients if use.before is not None]
        for number in range(len(given)):
            block = given[number]
            if block.deferred:
                return False
            if not self.writes_given[number]:
                for written in self.written_blocks:
                    if blocks_overlap(block, <Block>written):
                        return False
                continue
            for watched in self.watched:
                if blocks_overlap(block, watched.block):
                    return False
            for other in range(len(given)):
                if other != number and blocks_overlap(block, <Block>given[other]):
                    return False
            if block.read_only:
                return False
        return True

    cpdef list replay(self, list arguments):
        """Returns the result tensors."""
        cdef char** starts = pointers(len(self.blocks))
        try:
            return self.run(arguments, starts)
        finally:
            PyMem_Free(starts)

    cdef list run(self, list arguments, char** starts):
        cdef Gradient use
        cdef OutputView output_view
        cdef Py_ssize_t number
        cdef list blocks = self.prepared_blocks(starts)
        for use in self.gradients:
            if not use.is_read:
                set_gradient(use.tensor, None)  # first, so that the new one can have its memory
        self.make_room()
        for number, size in self.fresh:
            blocks[number] = new_block(self.plan.device, size)
        find_starts(blocks, starts)
        for number in range(len(arguments)):
            give(arguments[number], number, blocks, starts)
        for use in self.gradients:
            if use.before is not None:
                give(use.tensor.gradient, use.before.buffer, blocks, starts)
        for number in self.written:
            (<Block>blocks[number]).version[0] += 1

        arena = self.plan.run(starts)

        if self.holders:
            number = self.numbers[ARENA]
            blocks[number], starts[number] = arena, arena.data
        for use in self.gradients:
            if use.after is None:
                set_gradient(use.tensor, None)
            elif not use.stays:
                set_gradient(use.tensor, use.after.open(blocks, starts))
            if use.make is not None:
                parts = [output_view.open(blocks, starts) for output_view in use.parts]
                use.tensor.lazy_gradient = functools.partial(use.make, *parts)
        return [output_view.open(blocks, starts) for output_view in self.results]

    cdef int make_room(self) except -1:
        """A second arena is only better than copying gradients out of the first if it is small."""
        global arena_holders, held_bytes
        if arena_holders and arena_holders is not self.holders:
            if self.holders or self.plan.arena_size > held_bytes:
                release_arena()
        if self.holders:
            arena_holders, held_bytes = self.holders, self.kept_bytes
        return 0

    cdef list prepared_blocks(self, char** starts):
        """A copy of `blocks`, with constants that reflect the weights as they are now."""
        cdef Block weight
        cdef Packed packed
        cdef list blocks
        cdef uint64_t changes = 0
        cdef bint exported = False
        for weight in self.weights:
            changes += weight.version[0] + weight.ended_exports
            exported |= weight.exports > 0
        if self.preparation is not None and (exported or changes != self.prepared_at):
            blocks = list(self.blocks)  # into new memory: another thread may be using the old
            for number, size in self.constants:
                blocks[number] = new_block(self.plan.device, size)
            find_starts(blocks, starts)
            self.preparation.run(starts)
            for number, packed in self.packings:
                packed.block, blocks[number] = blocks[number], None
            self.blocks, self.prepared_at = blocks, changes
        blocks = list(self.blocks)
        for number, packed in self.packings:
            blocks[number] = packed.block
        return blocks


cpdef release_arena():
    """Copy out the gradients that a step has left there, so that the pool can have it back."""
    global arena_holders
    holders, arena_holders = arena_holders, []
    for reference in holders:
        if (tensor := reference()) is not None:
            gradient_of(tensor)


cdef void find_starts(list blocks, char** starts) noexcept:
    cdef Py_ssize_t number
    for number in range(len(blocks)):
        starts[number] = NULL if blocks[number] is None else (<Block>blocks[number]).data


cdef int give(Tensor tensor, Py_ssize_t number, list blocks, char** starts) except -1:
    blocks[number], starts[number] = tensor.memory, tensor.view.data
    return 0


def placeholder(Tensor argument not None):
    """The same elements under a Block of their own."""
    cdef Tensor result = wrap(&argument.view, argument.memory, argument.memory.read_only)
    result.memory.device, result.memory.version = argument.memory.device, argument.memory.version
    return result


def adopt(Tensor argument not None, Tensor used not None, Block block):
    """Give an argument what its placeholder, made over `block`, has gained."""
    if used.memory is not block:
        argument._take_memory(used)
    if used.wants_grad or used.gradient is not None:
        argument.wants_grad, argument.gradient = used.wants_grad, used.gradient
        argument.node, argument.output = used.node, used.output
        argument.writes += used.writes
        argument.memory.signature += 1


def set_enabled(bint wanted):
    global enabled
    enabled = wanted


def forget_recordings():
    """For a change of settings that makes a device choose other kernels."""
    global settings
    settings = settings[0] + 1, settings[1]


def use_precision(str name):
    """Each precision has its own recordings, so that a program can go back and forth."""
    global settings
    settings = settings[0], name


@cython.final
cdef class Entry:
    cdef object key, template, guards
    cdef list owners
    cdef Recording recording  # None for a call that has to run eagerly

    cdef bint applies(self) except -1:
        for owner in self.owners:
            if owner() is None:
                return False
        return (self.recording is None or self.recording.applies()) and self.guards.check()


cdef class RecordingCache:
    """Finds the recording for a call. A subclass deals with the calls that have none."""

    cdef readonly object function
    cdef public Py_ssize_t hits
    cdef Py_ssize_t capacity
    cdef list entries  # the most recently used first. Replaced, never changed: threads share it

    def __init__(self, function, capacity):
        self.function, self.capacity, self.entries = function, capacity, []

    def __call__(self, *arguments):
        cdef Entry entry
        cdef list tensors = [], entries = self.entries
        watching = observer()
        if watching is not None and watching.defers:
            return self.within_recording(arguments)
        if not enabled:
            return self.function(*arguments)
        key = settings, is_grad_enabled(), autocast_dtype(), describe(arguments, tensors)
        for entry in entries:
            if entry.key != key or not entry.applies():
                continue
            if entry is not entries[0]:
                self.entries = [entry] + [other for other in entries if other is not entry]
            self.hits += 1
            if entry.recording is None or entry.guards.watches_any(tensors):
                return self.function(*arguments)
            if not entry.recording.can_take(tensors):
                return self.function(*arguments)
            return rebuild(entry.template, iter(entry.recording.replay(tensors)))
        return self.missed(key, arguments, tensors)

    def remember(self, key, owners, guards, Recording recording, template):
        cdef Entry old, entry = Entry()
        cdef list entries = self.entries
        if key[0] != settings:  # they changed while it was being made
            return
        guards.seal()
        entry.key, entry.owners, entry.guards = key, owners, guards
        entry.recording, entry.template = recording, template
        light = [
            old
            for old in entries[self.capacity - 1:MOST_LIGHT_RECORDINGS - 1]
            if old.recording is not None and old.recording.is_light and old.key != key
        ]
        self.entries = [entry] + entries[:self.capacity - 1] + light
