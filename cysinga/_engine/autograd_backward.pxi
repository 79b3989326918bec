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
    cdef bint is_recorded = not paused and is_tracked(<Tensor>gradient)
    cdef Tensor fitted = sum_to(<Tensor>gradient, edge.shape, edge.dtype)
    if fitted is None:
        raise GradientError(
            f"{context.function.__name__}: backward returned a gradient of shape "
            f"{gradient.shape} for an input of shape {edge.shape}"
        )
    if fitted.dtype is not edge.dtype or fitted.memory.device is not edge.device:
        fitted = copy_of(fitted, edge.dtype, edge.device)
    if is_recorded:
        return fitted if fitted is gradient else following(alias(fitted), edge_to(<Tensor>gradient))
    return alias(fitted)


cdef bint is_ours(Tensor gradient) noexcept:
    """Whether nobody else can see this memory. The pass holds only aliases that it made."""
    return (
        paused
        and gradient.memory.references == 1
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
    return as_sum_of(result, (total, more))


@cython.final
cdef class BackwardPass:
    """One pass from some outputs back to the leaves."""

    cdef list queue  # a heap of the nodes that have a gradient waiting, latest first
    cdef dict waiting  # node -> {output: gradient}
    cdef dict leaves  # tensor -> gradient
    cdef dict tapped  # (node, output) -> gradient, for intermediate values that were asked for
    cdef set useful  # if not None, the only nodes worth running, and leaves worth reaching
    cdef object reducer  # it is told when the pass first gets below the node `due`
    cdef uint64_t due
    cdef bint retain_graph, create_graph

    def __cinit__(self, bint retain_graph, bint create_graph):
        self.retain_graph, self.create_graph = retain_graph, create_graph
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

    cdef int run(self, outputs, gradients) except -1:
        global paused
        cdef bint was_paused = paused
        cdef Context context
        paused = not self.create_graph
        try:
            for output, gradient in zip(outputs, gradients):
                self.send(edge_to(<Tensor?>output), held(<Tensor?>gradient))
            while self.queue:
                context = heappop(self.queue)[1]
                if context.sequence < self.due:
                    self.due = self.reducer.reached(context.sequence, self.leaves)
                self.run_node(context)
            if self.reducer is not None:
                self.reducer.finish(self.leaves)
            for leaf in self.leaves:
                if (<Tensor>leaf).hooks:
                    self.leaves[leaf] = after_hooks((<Tensor>leaf).hooks, self.leaves[leaf])
        finally:
            paused = was_paused
            if observer() is not None:
                observer().went_back(self.create_graph)
        return 0

    cdef int run_node(self, Context node) except -1:
        cdef dict slots = self.waiting.pop(node)
        cdef Context context = node
        cdef list fitted
        if node.hooks is not None:
            for output in slots:
                slots[output] = after_hooks(node.hooks.get(output), slots[output])
        if self.useful is not None:
            for output in slots:
                if (node, output) in self.tapped:
                    self.tapped[node, output] = held(slots[output])
            if node not in self.useful:
                return 0
        if observer() is not None:
            observer().going_back(node.scope)
        if node.function is View and self.add_to_part(node, slots[0]):
            return 0
        if self.useful is not None or self.create_graph or node.recompute is not None:
            context = self.for_this_pass(node)
        returned = call_backward(context, incoming(context, slots))
        if context is not node:
            attributes_of(node).update(attributes_of(context))
        if (context.saved or context.inputs is not None) and not self.retain_graph:
            node.saved = node.inputs = node.recompute = None
        fitted = outgoing(context, returned if isinstance(returned, tuple) else (returned,))
        context = slots = returned = None  # so that a gradient passed straight through is ours
        for edge, gradient in zip(node.edges, fitted):
            if gradient is not None:
                self.send(edge, gradient)
        return 0

    cdef Context for_this_pass(self, Context node):
        """A copy, since another thread may be passing through the same node."""
        cdef Context copy = Context.__new__(Context)
        cdef Context source = node if node.recompute is None else node.recompute(node)
        copy.node, copy.function, copy.edges = node, node.function, node.edges
        copy.results, copy.origins = node.results, node.origins
        attributes_of(copy).update(attributes_of(node))
        copy.saved, copy.versions = source.saved, source.versions
        copy.inputs, copy.input_versions = source.inputs, source.input_versions
        copy.needs_input_grad = tuple([self.leads_to_a_target(edge) for edge in node.edges])
        copy.creates_graph = self.create_graph
        return copy

    cdef bint leads_to_a_target(self, Edge edge) except -1:
        if edge is None or self.useful is None:
            return edge is not None
        if edge.leaf is not None:
            return edge.leaf in self.useful
        return edge.node in self.useful or (edge.node, edge.output) in self.tapped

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
        self.useful = {edge.leaf for edge in targets if edge.leaf is not None}
        self.tapped = {(edge.node, edge.output): None for edge in targets if edge.leaf is None}
        earliest = min([0 if edge.node is None else edge.node.sequence for edge in targets] or [0])
        cdef dict seen = nodes_behind(outputs, earliest)
        for sequence in sorted(seen):
            context = seen[sequence]
            for edge in context.edges:
                if self.leads_to_a_target(edge):
                    self.useful.add(context)
        return 0


cdef dict nodes_behind(outputs, uint64_t earliest=0):
    """By their numbers, which are above `earliest`."""
    cdef Edge edge
    cdef Context context
    cdef list stack = [edge_to(<Tensor?>output).node for output in outputs]
    cdef dict seen = {}
    while stack:
        context = stack.pop()
        if context is not None and context.sequence > earliest and context.sequence not in seen:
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


def gradient_hooks(Tensor tensor not None):
    """The dict of the functions that are called with its gradient."""
    cdef Edge edge = edge_to(tensor)
    if edge.leaf is not None:
        tensor.memory.signature += 1  # a recording would not call them
        tensor.hooks = tensor.hooks or {}
        return tensor.hooks
    edge.node.hooks = edge.node.hooks or {}
    return edge.node.hooks.setdefault(edge.output, {})


cdef Tensor after_hooks(dict hooks, Tensor gradient):
    for hook in list(hooks.values()) if hooks else ():
        if observer() is not None:
            observer().graph_break("calls a hook")
        # A copy, since other gradients may be the same memory, and a hook may keep or change it.
        given = copy_into(empty_like(gradient), gradient)
        found = given if (returned := hook(given)) is None else returned
        if not isinstance(found, Tensor):
            raise TypeError(f"backward: a hook must return a Tensor or None, not {found!r}")
        if (found.shape, found.dtype, found.device) != (given.shape, given.dtype, given.device):
            raise GradientError(
                f"backward: a hook returned a {found.dtype} gradient of shape {found.shape} on "
                f"{found.device}, for a {given.dtype} one of shape {given.shape} on {given.device}"
            )
        gradient = held(found)
    return gradient


cdef Tensor held(Tensor gradient):
    """As a pass holds it: an alias of its own, unless its history is wanted."""
    return alias(gradient) if paused else gradient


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
    if context.creates_graph and isinstance(context.function, type):
        refuse_unsaved(context)
    if context.creates_graph and not getattr(context.function, "backward_is_ops", False):
        return through_composite(context, gradients)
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
        fit_to_edge(gradient, edge, context) if is_needed and gradient is not None else None
        for edge, is_needed, gradient in zip(context.edges, context.needs_input_grad, returned)
    ]


cdef Tensor laid_out_like(Tensor gradient, Tensor tensor):
    """The gradient in memory of its own, in the tensor's order, as the optimizers want it."""
    if is_ours(gradient) and same_layout(&gradient.view, &tensor.view):
        return gradient
    return copy_into(empty_like(tensor), gradient)


def accumulate_gradients(outputs, gradients, bint retain_graph, bint create_graph=False):
    """Add to each leaf's ``grad``. If the pass fails, no ``grad`` has changed."""
    cdef BackwardPass backward = BackwardPass(retain_graph, create_graph)
    cdef Tensor leaf, gradient
    if backward_hook is not None:
        backward.reducer, gradients = backward_hook(first_uses(outputs), gradients)
        if backward.reducer is not None:
            backward.due = <uint64_t>-1
    if create_graph and backward.reducer is not None:
        raise GradientError("backward: sums over ranks have no history; use autograd.grad")
    if create_graph and observer() is not None:
        observer().graph_break("leaves a history in .grad; use autograd.grad")
    backward.run(outputs, gradients)
    cdef set targets = {  # nobody has seen one that is still lazy
        leaf.gradient.memory for leaf in backward.leaves if leaf.gradient is not None
    }
    for leaf, gradient in backward.leaves.items():
        if leaf.shape != gradient.shape or leaf.view.dtype != gradient.view.dtype or (
            leaf.memory.device is not gradient.memory.device
        ):
            raise GradientError("backward: a tensor was reset or moved after it had been used")
        if gradient.memory in targets and not create_graph:  # a `grad` was passed in, and is about to change
            backward.leaves[leaf] = copy_of(gradient)
    gradient = None
    with accumulating:
        previous = set_grad_enabled(create_graph)
        try:
            add_to_leaves(backward.leaves)
        finally:
            set_grad_enabled(previous)


cdef int add_to_leaves(dict leaves) except -1:
    cdef Tensor leaf, gradient
    while leaves:
        leaf, gradient = leaves.popitem()
        if not leaf.wants_grad:
            continue
        if leaf.grad is None:  # through the property, which tells a recorder
            leaf.gradient = laid_out_like(gradient, leaf)
        elif (
            paused
            and leaf.gradient.memory.owner is None
            and is_dense(&leaf.gradient.view)
            and not is_tracked(leaf.gradient)
        ):
            launch_add(leaf.gradient, leaf.gradient, gradient)
        else:
            leaf.gradient = laid_out_like(added(gradient, held(leaf.gradient)), leaf)
    return 0


def compute_gradients(outputs, gradients, inputs, bint retain_graph, bint create_graph=False):
    """The gradient for each of `inputs`, or None where the outputs do not depend on it."""
    cdef BackwardPass backward = BackwardPass(retain_graph, create_graph)
    cdef list found = gradients_for(backward, outputs, gradients, inputs)
    previous = set_grad_enabled(create_graph)
    try:
        # The alias stops an input that is given twice from getting the same memory twice.
        return [
            None if gradient is None else held(laid_out_like(gradient, tensor))
            for gradient, tensor in zip(found, inputs)
        ]
    finally:
        set_grad_enabled(previous)


cdef list gradients_for(BackwardPass backward, outputs, gradients, inputs):
    cdef Edge edge
    cdef list targets = [edge_to(<Tensor?>tensor) for tensor in inputs]
    backward.keep_to(outputs, targets)
    backward.run(outputs, gradients)
    return [
        backward.tapped[edge.node, edge.output] if edge.leaf is None
        else backward.leaves.get(edge.leaf)
        for edge in targets
    ]
