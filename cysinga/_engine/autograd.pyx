"""Reverse-mode differentiation: recording nodes, and the backward pass. It knows no operations."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from cysinga._core cimport (
    Device,
    Tensor,
    alias,
    base_of,
    copy_of,
    is_stale_view,
    is_tracked,
    launch,
    observer,
)
from cysinga._launch cimport cs_compute_dtype, cs_is_float
from cysinga._layout cimport extent, is_dense, repeats_elements, same_layout

import os
from heapq import heappop, heappush
from threading import RLock

from cysinga._core import compute_dtype, empty, empty_like


cdef extern from *:
    "static _Thread_local int cs_paused, cs_freeing;"
    bint paused "cs_paused"
    bint freeing "cs_freeing"
    object PyObject_GenericGetDict(object, void*)

cdef uint64_t nodes_recorded = 0
cdef object accumulating = RLock()  # a kernel that adds to a gradient lets other threads run
cdef list unfreed = []  # see Context.__dealloc__
cdef object backward_hook = None  # see set_backward_hook


def _forget_other_threads():
    global accumulating
    accumulating = RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class GradientError(ValueError, RuntimeError):
    """A gradient was asked for that cannot be computed correctly."""


GradientError.__module__ = "cysinga.autograd"


cpdef bint is_grad_enabled() noexcept:
    """Whether this thread records operations: False inside ``no_grad``."""
    return not paused


def set_grad_enabled(bint enabled):
    """Returns the previous setting."""
    global paused
    cdef bint previous = not paused
    paused = not enabled
    return previous


@cython.final
cdef class Edge:
    """Where a gradient goes: to an output of an earlier node, or to a leaf tensor."""

    cdef Context node
    cdef int output
    cdef Tensor leaf
    cdef tuple shape
    cdef object dtype
    cdef Device device
    cdef uint64_t version


@cython.final
cdef class Context:
    """One recorded call: what ``forward`` leaves for ``backward``. It takes any attribute."""

    def __init__(self):
        raise TypeError("a context is made by Function.apply")

    def __dealloc__(self):
        # A chain of a million nodes is freed by the loop of the first, and not by recursion.
        global freeing
        if self.edges is None:
            return
        unfreed.append(self.edges)
        self.edges = None
        cdef dict attributes = PyObject_GenericGetDict(self, NULL)
        if attributes:  # a Function may have kept its inputs there
            unfreed.append(attributes.copy())
            attributes.clear()
        if not freeing:
            freeing = True
            while unfreed:
                unfreed.pop()
            freeing = False

    def save_for_backward(self, *tensors):
        """Keep tensors until backward has used them, and watch them for changes in place."""
        if self.edges is not None:
            self.saved = tensors

    @property
    def saved_tensors(self):
        if self.saved is None:
            raise GradientError(
                f"backward: what {self.function.__name__} saved was freed by an earlier backward; "
                "pass retain_graph=True to that one"
            )
        for tensor, version in zip(self.saved, self.versions or ()):
            if version is not None and (<Tensor>tensor).memory.version[0] != version:
                raise GradientError(
                    f"backward: {self.function.__name__} needs a tensor of shape {tensor.shape} "
                    "that has since been changed in place"
                )
        return self.saved


cdef Edge edge_to(Tensor tensor):
    cdef Edge edge = Edge.__new__(Edge)
    if is_stale_view(tensor):
        follow_base(tensor)
    if tensor.node is None:
        edge.leaf = tensor
    else:
        edge.node, edge.output = <Context>tensor.node, tensor.output
    edge.shape, edge.dtype, edge.device = tensor.shape, tensor.dtype, tensor.memory.device
    edge.version = tensor.memory.version[0]
    return edge


cdef bint wants_record(tuple arguments) noexcept:
    for argument in arguments:
        if isinstance(argument, Tensor) and is_tracked(<Tensor>argument):
            return not paused
    return False


cdef Context open_record(object function, tuple arguments):
    """A context for a call. Its edges are None if there is nothing to record."""
    global nodes_recorded
    cdef Context context = Context.__new__(Context)
    context.function, context.saved = function, ()
    if not wants_record(arguments):
        context.needs_input_grad = (False,) * len(arguments)
        return context
    context.edges = tuple([
        edge_to(<Tensor>x) if isinstance(x, Tensor) and is_tracked(<Tensor>x) else None
        for x in arguments
    ])
    context.needs_input_grad = tuple([edge is not None for edge in context.edges])
    # Edges always lead to a lower number, so that is an order for the backward pass.
    nodes_recorded += 1
    context.sequence = nodes_recorded
    if observer() is not None:
        context.scope = observer().scope
    return context


cdef int close_record(Context context, Tensor result, tuple saved) except -1:
    # Aliases, because a saved output would otherwise hold its own history in a cycle.
    if saved:
        context.saved = tuple([alias(<Tensor>x) if isinstance(x, Tensor) else x for x in saved])
        context.versions = tuple(
            [(<Tensor>x).memory.version[0] if isinstance(x, Tensor) else None for x in saved]
        )
    set_history(result, context, 0)
    return 0


cdef void set_history(Tensor tensor, Context context, int output) noexcept:
    if tensor is not None and cs_is_float(tensor.view.dtype):
        tensor.node, tensor.output, tensor.wants_grad = context, output, True


cdef object own_output(object value, list others):
    """`value` with memory of its own, so that a write to it can change no other history."""
    if not isinstance(value, Tensor):
        return value
    cdef Tensor tensor = <Tensor>value
    cdef bint shared = repeats_elements(&tensor.view)
    for other in others:
        shared |= isinstance(other, Tensor) and (<Tensor>other).memory is tensor.memory
    others.append(tensor)
    return copy_of(tensor) if shared else alias(tensor)


def apply(function, *arguments):
    for argument in arguments:
        if isinstance(argument, (list, tuple)) and wants_record(tuple(argument)):
            raise TypeError(
                f"{function.__name__}: tensors inside a list or tuple would get no gradients; "
                "pass each as an argument"
            )
    return call_and_record(function, arguments)


cdef object call_and_record(object function, tuple arguments):
    """Call ``forward`` with these arguments, and record that if any of them wants gradients."""
    global paused
    cdef Context context = open_record(function, arguments)
    cdef bint was_paused = paused
    cdef list others
    paused = True
    try:
        result = function.forward(context, *arguments)
    finally:
        paused = was_paused
    if context.edges is None:
        return result

    for edge, argument in zip(context.edges, arguments):
        if edge is not None and (<Edge>edge).version != (<Tensor>argument).memory.version[0]:
            raise GradientError(f"{function.__name__}: forward changed an input in place")
    others = list(arguments)
    if isinstance(result, Tensor):
        result = own_output(result, others)
        close_record(context, <Tensor>result, context.saved)
        return result
    if not isinstance(result, tuple):
        raise TypeError(
            f"{function.__name__}: forward must return a Tensor or a tuple, "
            f"not {type(result).__name__}"
        )
    result = tuple([own_output(value, others) for value in result])
    close_record(context, None, context.saved)
    context.results = tuple(
        [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in result]
    )
    for output, value in enumerate(result):
        if isinstance(value, Tensor):
            set_history(<Tensor>value, context, output)
    return result


# Views and writes in place. A write through any view becomes a node in the history of the base.
# The base's other views notice when they are next used, and take their history from it afresh.

cdef int record_view(Tensor view, tuple arguments, object vjp) except -1:
    """Make a new tensor on the memory of the first argument a view of it."""
    cdef Tensor source = <Tensor?>arguments[0], base = base_of(source)
    if (paused and is_tracked(source)) or (source.no_grad_view and not is_tracked(source)):
        view.no_grad_view = True
        return 0
    view.base = source if base is None else base
    view.writes = view.base.writes
    if is_tracked(source):
        context = open_record(View, (source,))
        context.vjp, context.settings = vjp, (source.shape,) + arguments[1:]
        set_history(view, context, 0)
    return 0


class View:
    @staticmethod
    def backward(context, Tensor gradient):
        return context.vjp(gradient, *context.settings)


@cython.final
cdef class ViewInfo:
    """Where a view lies in its base. It can find the same place in a gradient."""

    cdef tuple base_shape, base_strides, shape, strides
    cdef int64_t span, base_start, shift

    def __init__(self, Tensor view, Tensor base):
        cdef int64_t low, high
        extent(&base.view, &low, &high)
        self.span, self.base_start, self.shift = high - low, -low, view._offset - base._offset
        self.base_shape, self.base_strides = base.shape, base._strides
        self.shape, self.strides = view.shape, view._strides

    cdef Tensor like_base(self, Tensor gradient):
        flat = empty(self.span, gradient.dtype, gradient.device)
        return flat._view(self.base_shape, self.base_strides, self.base_start)


class AsStrided:
    @staticmethod
    def backward(context, Tensor gradient):
        cdef ViewInfo info = context.info
        cdef Tensor whole = info.like_base(gradient)
        shape = tuple([n if stride else min(n, 1) for n, stride in zip(info.shape, info.strides)])
        launch("copy", (whole,), (0,))
        total = sum_to(gradient, shape, gradient.dtype)
        launch("copy", (whole._view(shape, info.strides, info.shift),), (total,))
        return whole


class CopySlices:
    @staticmethod
    def backward(context, Tensor gradient):
        cdef ViewInfo info = context.info
        if info is None:
            return None, gradient
        cdef Tensor whole = info.like_base(gradient)
        launch("copy", (whole,), (gradient,))
        part = whole._view(info.shape, info.strides, info.shift)
        written = copy_of(part) if context.needs_input_grad[1] else None
        launch("copy", (part,), (0,))
        return whole, written


cdef int follow_base(Tensor view) except -1:
    global paused
    cdef bint was_paused = paused
    paused = False
    try:
        context = open_record(AsStrided, (view.base,))
    finally:
        paused = was_paused
    context.info = ViewInfo(view, view.base)
    view.writes = view.base.writes
    set_history(view, context, 0)
    return 0


def check_writable(str name, Tensor target not None, *, bint initializing=False):
    """Raise unless `target` may be changed in place.

    With `initializing`, a parameter may be overwritten, as if under no_grad.
    """
    cdef Tensor base = target if base_of(target) is None else target.base
    if target.memory.read_only:
        raise ValueError(f"{name}: the tensor's memory is read-only")
    if repeats_elements(&target.view):
        raise ValueError(f"{name}: cannot write to a broadcast view, whose elements repeat")
    if base.wants_grad and base.node is None and not (paused or initializing):
        raise GradientError(
            f"{name}: cannot change a tensor with requires_grad=True in place while recording; "
            "use `with autograd.no_grad():`"
        )
    if target.no_grad_view and not (paused or initializing):
        raise GradientError(
            f"{name}: this view was made under no_grad, so a write through it cannot be recorded; "
            "write under no_grad too, or make the view outside it"
        )


cpdef Tensor copy_into(Tensor target, object source):
    """Overwrite `target` with a tensor or a number, and record that. Returns `target`."""
    launch("copy", (target,), (source,))
    cdef Tensor base = target if base_of(target) is None else target.base
    if not cs_is_float(base.view.dtype) or (base.wants_grad and base.node is None):
        return target  # a parameter that is being initialised stays a leaf
    cdef Context context = open_record(CopySlices, (base, source))
    if context.edges is not None:
        if repeats_elements(&base.view):
            raise GradientError("cannot record a write to a tensor whose elements repeat")
        context.info = None if base is target else ViewInfo(target, base)
        set_history(base, context, 0)
        base.writes += 1
    return target


# The backward pass.

cdef Tensor sum_to(Tensor gradient, tuple shape, object dtype):
    """Undo broadcasting. None if `shape` does not broadcast to the gradient's.

    A sum that is on its way to another `dtype` is not rounded to 16 bits first.
    """
    cdef tuple full = gradient.shape
    if full == shape:
        return gradient
    cdef tuple padded = (1,) * (len(full) - len(shape)) + shape
    if len(padded) != len(full):
        return None
    for n, m in zip(padded, full):
        if n != 1 and n != m:
            return None
    if dtype is not gradient.dtype:
        dtype = compute_dtype(gradient.dtype)
    total = empty(padded, dtype, gradient.device)
    launch("sum", (total,), (gradient, None), (), (1.0,))
    return total._view(shape, total._strides[len(full) - len(shape):])


cdef Tensor fit_to_edge(object gradient, Edge edge, Context context):
    if not isinstance(gradient, Tensor):
        raise TypeError(
            f"{context.function.__name__}: backward must return Tensors or None, "
            f"not {type(gradient).__name__}"
        )
    cdef Tensor fitted = sum_to(<Tensor>gradient, edge.shape, edge.dtype)
    if fitted is None:
        raise GradientError(
            f"{context.function.__name__}: backward returned a gradient of shape "
            f"{gradient.shape} for an input of shape {edge.shape}"
        )
    if fitted.dtype is not edge.dtype or fitted.memory.device is not edge.device:
        return copy_of(fitted, edge.dtype, edge.device)
    return alias(fitted)


cdef bint is_ours(Tensor gradient) noexcept:
    """Whether nobody else can see this memory. The pass holds only aliases that it made."""
    return (
        gradient.memory.references == 1
        and gradient.memory.owner is None
        and is_dense(&gradient.view)
    )


cdef int launch_add(Tensor result, Tensor a, Tensor b) except -1:
    launch("add", (result,), (a, b), (cs_compute_dtype(result.view.dtype),))
    return 0


cdef Tensor added(Tensor total, Tensor more):
    if total is None:
        return more
    if not is_ours(total):
        total, more = more, total
    result = total if is_ours(total) else empty_like(total)
    launch_add(result, total, more)
    return result


@cython.final
cdef class BackwardPass:
    """One pass from some outputs back to the leaves."""

    cdef list queue  # a heap of the nodes that have a gradient waiting, latest first
    cdef dict waiting  # node -> {output: gradient}
    cdef dict leaves  # tensor -> gradient
    cdef dict tapped  # (node, output) -> gradient, for intermediate values that were asked for
    cdef set useful  # if not None, the only nodes worth running
    cdef object reducer  # it is told when the pass first gets below the node `due`
    cdef uint64_t due

    def __cinit__(self):
        self.queue, self.waiting, self.leaves, self.tapped = [], {}, {}, {}

    cdef int send(self, Edge edge, Tensor gradient) except -1:
        if edge.leaf is not None:
            self.leaves[edge.leaf] = added(self.leaves.get(edge.leaf), gradient)
            return 0
        cdef dict slots = self.waiting.get(edge.node)
        if slots is None:
            slots = self.waiting[edge.node] = {}
            heappush(self.queue, (-<int64_t>edge.node.sequence, edge.node))
        slots[edge.output] = added(slots.get(edge.output), gradient)
        return 0

    cdef int run(self, outputs, gradients, bint retain_graph) except -1:
        global paused
        cdef bint was_paused = paused
        cdef Context context
        paused = True
        try:
            for output, gradient in zip(outputs, gradients):
                self.send(edge_to(<Tensor?>output), alias(<Tensor?>gradient))
            while self.queue:
                context = heappop(self.queue)[1]
                if context.sequence < self.due:
                    self.due = self.reducer.reached(context.sequence, self.leaves)
                self.run_node(context, retain_graph)
            if self.reducer is not None:
                self.reducer.finish(self.leaves)
        finally:
            paused = was_paused
            if observer() is not None:
                observer().went_back()
        return 0

    cdef int run_node(self, Context context, bint retain_graph) except -1:
        cdef dict slots = self.waiting.pop(context)
        cdef list fitted
        if self.useful is not None:
            for output in slots:
                if (context, output) in self.tapped:
                    self.tapped[context, output] = alias(slots[output])
            if context not in self.useful:
                return 0
        if observer() is not None:
            observer().going_back(context.scope)
        if context.function is View and self.add_to_part(context, slots[0]):
            return 0
        returned = call_backward(context, incoming(context, slots))
        if context.saved and not retain_graph:
            context.saved = None
        fitted = outgoing(context, returned if isinstance(returned, tuple) else (returned,))
        slots = returned = None  # so that a gradient passed straight through counts as ours
        for edge, gradient in zip(context.edges, fitted):
            if gradient is not None:
                self.send(edge, gradient)
        return 0

    cdef bint add_to_part(self, Context view, Tensor gradient) except -1:
        """Whether a slice's gradient could go straight into what its base has got so far."""
        cdef Edge edge = view.edges[0]
        cdef Tensor total = self.leaves.get(edge.leaf)
        if edge.leaf is None:
            total = self.waiting.get(edge.node, {}).get(edge.output)
        if total is None or not is_ours(total) or not hasattr(view.vjp, "select"):
            return False
        part = view.vjp.select(total, *view.settings[1:])
        launch_add(part, part, gradient)
        return True

    cdef int keep_to(self, outputs, list targets) except -1:
        """Mark the nodes that lie between `outputs` and the `targets` edges."""
        cdef Edge edge
        cdef Context context
        cdef set leaves = {edge.leaf for edge in targets if edge.leaf is not None}
        cdef dict seen = nodes_behind(outputs)
        self.tapped = {(edge.node, edge.output): None for edge in targets if edge.leaf is None}
        self.useful = set()
        for sequence in sorted(seen):
            context = seen[sequence]
            for edge in context.edges:
                if edge is not None and (
                    edge.leaf in leaves
                    or edge.node in self.useful
                    or (edge.node, edge.output) in self.tapped
                ):
                    self.useful.add(context)
        return 0


cdef dict nodes_behind(outputs):
    """By their numbers."""
    cdef Edge edge
    cdef Context context
    cdef list stack = [edge_to(<Tensor?>output).node for output in outputs]
    cdef dict seen = {}
    while stack:
        context = stack.pop()
        if context is not None and context.sequence not in seen:
            seen[context.sequence] = context
            stack.extend([edge.node for edge in context.edges if edge is not None])
    return seen


def first_uses(outputs):
    """For each leaf behind `outputs`, the number of the node after which its gradient is final."""
    cdef Edge edge
    cdef dict found = {output: 0 for output in outputs if edge_to(<Tensor?>output).node is None}
    for sequence, context in sorted(nodes_behind(outputs).items()):
        for edge in (<Context>context).edges:
            if edge is not None and edge.leaf is not None:
                found.setdefault(edge.leaf, sequence)
    return found


def set_backward_hook(function):
    """Have each `backward` ask ``function(first_uses, gradients)`` for a reducer, or None, and
    for the gradients to start from.

    The reducer's ``reached(node, leaves)`` says below which node to call it again, and its
    ``finish(leaves)`` may replace the gradients in that dict.
    """
    global backward_hook
    backward_hook = function


cdef list incoming(Context context, dict slots):
    if context.results is None:
        return [slots[0]]
    gradients = []
    for output, result in enumerate(context.results):
        if output not in slots and result is not None:
            slots[output] = empty(*result)
            launch("copy", (slots[output],), (0,))
        gradients.append(slots.get(output))
    return gradients


cdef uint64_t total_version(list gradients) noexcept:
    cdef uint64_t total = 0
    for gradient in gradients:
        if gradient is not None:
            total += (<Tensor>gradient).memory.version[0]
    return total


cdef object call_backward(Context context, list gradients):
    cdef uint64_t version = total_version(gradients)
    returned = context.function.backward(context, *gradients)
    if total_version(gradients) != version:
        raise GradientError(
            f"{context.function.__name__}: backward changed a gradient in place, which other "
            "nodes may share"
        )
    return returned


cdef list outgoing(Context context, tuple returned):
    if len(returned) > len(context.edges) or any(context.needs_input_grad[len(returned):]):
        raise GradientError(
            f"{context.function.__name__}: backward returned {len(returned)} gradients "
            f"for {len(context.edges)} arguments"
        )
    return [
        None if edge is None or gradient is None else fit_to_edge(gradient, edge, context)
        for edge, gradient in zip(context.edges, returned)
    ]


cdef Tensor laid_out_like(Tensor gradient, Tensor tensor):
    """The gradient in memory of its own, in the tensor's order, as the optimizers want it."""
    if is_ours(gradient) and same_layout(&gradient.view, &tensor.view):
        return gradient
    result = empty_like(tensor)
    launch("copy", (result,), (gradient,))
    return result


def accumulate_gradients(outputs, gradients, bint retain_graph):
    """Add to each leaf's ``grad``. If the pass fails, no ``grad`` has changed."""
    cdef BackwardPass backward = BackwardPass()
    cdef Tensor leaf, gradient
    if backward_hook is not None:
        backward.reducer, gradients = backward_hook(first_uses(outputs), gradients)
        if backward.reducer is not None:
            backward.due = <uint64_t>-1
    backward.run(outputs, gradients, retain_graph)
    cdef set targets = {  # nobody has seen one that is still lazy
        leaf.gradient.memory for leaf in backward.leaves if leaf.gradient is not None
    }
    for leaf, gradient in backward.leaves.items():
        if leaf.shape != gradient.shape or leaf.view.dtype != gradient.view.dtype or (
            leaf.memory.device is not gradient.memory.device
        ):
            raise GradientError("backward: a tensor was reset or moved after it had been used")
        if gradient.memory in targets:  # a `grad` was passed in, and is about to change
            backward.leaves[leaf] = copy_of(gradient)
    gradient = None
    with accumulating:
        add_to_leaves(backward.leaves)


cdef int add_to_leaves(dict leaves) except -1:
    cdef Tensor leaf, gradient
    while leaves:
        leaf, gradient = leaves.popitem()
        if not leaf.wants_grad:
            continue
        if leaf.grad is None:  # through the property, which tells a recorder
            leaf.gradient = laid_out_like(gradient, leaf)
        elif leaf.gradient.memory.owner is None and is_dense(&leaf.gradient.view):
            launch_add(leaf.gradient, leaf.gradient, gradient)
        else:
            leaf.gradient = laid_out_like(added(gradient, alias(leaf.gradient)), leaf)
    return 0


def compute_gradients(outputs, gradients, inputs, bint retain_graph):
    """The gradient for each of `inputs`, or None where the outputs do not depend on it."""
    cdef BackwardPass backward = BackwardPass()
    cdef Edge edge
    cdef list targets = [edge_to(<Tensor?>tensor) for tensor in inputs]
    backward.keep_to(outputs, targets)
    backward.run(outputs, gradients, retain_graph)
    found = []
    for edge, tensor in zip(targets, inputs):
        if edge.leaf is None:
            gradient = backward.tapped[edge.node, edge.output]
        else:
            gradient = backward.leaves.get(edge.leaf)
        # The alias stops an input that is given twice from getting the same memory twice.
        found.append(None if gradient is None else alias(laid_out_like(gradient, tensor)))
    return found
