# Gradients that have a history of their own.

class Sum:
    """The node of a value that is its inputs added, summed over some axes, or cast."""

    backward_is_ops = True

    @staticmethod
    def backward(Context context, Tensor gradient):
        return tuple([
            None if edge is None else spread_to(gradient, (<Edge>edge).shape)
            for edge in context.edges
        ])


cdef Tensor spread_to(Tensor gradient, tuple shape):
    if gradient.shape == shape:
        return gradient
    cdef Tensor result = empty(shape, gradient.dtype, gradient.device)
    return copy_into(result, gradient)


cdef Tensor as_sum_of(Tensor result, tuple terms):
    if wants_record(terms):
        set_history(result, open_record(Sum, terms), 0)
    return result


cdef Tensor following(Tensor value, Edge edge):
    """Give `value` a node of its own, which hands its gradient to `edge`."""
    global nodes_recorded
    cdef Context context
    if edge is not None:
        nodes_recorded += 1
        context = Context.__new__(Context)
        context.function, context.sequence, context.saved = Sum, nodes_recorded, ()
        context.edges, context.needs_input_grad = (edge,), (True,)
        set_history(value, context, 0)
    return value


class LinearMap:
    backward_is_ops = True

    @staticmethod
    def forward(context, x, function, transposed, *constants):
        context.save_for_backward(*constants)
        context.functions = transposed, function
        return function(x, *constants)

    @staticmethod
    def backward(Context context, Tensor gradient):
        return linear_map(*context.functions, gradient, *context.saved_tensors)


def linear_map(function, transposed, Tensor x not None, *constants):
    """``function(x, *constants)``, which is linear in `x`, and may launch kernels directly.

    It and `transposed` are each other's gradients, to any order.
    """
    if paused or not is_tracked(x):
        return function(x, *constants)
    return call_and_record(LinearMap, (x, function, transposed) + aliases_of(constants), False)


cdef tuple origins_of(tuple saved, tuple arguments, object result):
    cdef tuple known = arguments + (<tuple>result if isinstance(result, tuple) else (result,))
    cdef list origins = [None] * len(saved)
    cdef Py_ssize_t index, place
    for index in range(len(saved)):
        for place in range(len(known)):
            if known[place] is saved[index]:
                origins[index] = place
                break
    return tuple(origins)


cdef tuple with_histories(Context context):
    """The saved tensors, among which inputs and outputs have their histories back."""
    cdef Edge edge
    cdef list found = list(context.saved)
    for index, place in enumerate(context.origins or () if found else ()):
        if not isinstance(found[index], Tensor) or not found[index]._is_float:
            continue
        if place is None:
            if isinstance(context.function, type):  # an Op knows what its by-products are
                raise GradientError(
                    f"{context.function.__name__}: a saved tensor of shape {found[index].shape} is "
                    "neither an input nor a result, so create_graph would take it for a constant; "
                    "compute it again in backward or, if it is one, keep it as an attribute"
                )
        elif place >= len(context.edges):
            found[index] = alias(found[index])
            set_history(found[index], context.node, place - len(context.edges))
        elif (edge := context.edges[place]) is None:
            continue
        elif edge.leaf is not None:
            found[index] = following(alias(found[index]), edge)
        else:
            found[index] = alias(found[index])
            set_history(found[index], edge.node, edge.output)
    return tuple(found)


cdef tuple through_composite(Context context, list gradients):
    """Differentiate a fused op's definition in simpler ones."""
    cdef Edge edge
    if context.inputs is None and getattr(context.function, "composite", None) is None:
        raise GradientError(
            f"{context.function.__name__}: its gradient cannot be differentiated. If its backward "
            "uses only tensor operations on saved inputs and results, set backward_is_ops = True"
        )
    context.require_saved()
    context.require_unchanged(context.inputs, context.input_versions)
    # A node for each, at which the inner pass stops: one tensor may be several of the inputs.
    inputs = [
        x if edge is None else following(alias(x), edge)
        for x, edge in zip(context.inputs, context.edges)
    ]
    results = context.function.redispatch(tuple(inputs), decompose=True)
    outputs, starts = [], []
    for y, dy in zip(results if isinstance(results, tuple) else (results,), gradients):
        if y.requires_grad:
            outputs.append(y)
            starts.append(dy if dy.dtype is y.dtype else copy_into(empty_like(dy, y.dtype), dy))
    wanted = [x for x, is_needed in zip(inputs, context.needs_input_grad) if is_needed]
    found = iter(gradients_for(BackwardPass(True, True), outputs, starts, wanted))
    return tuple([next(found) if is_needed else None for is_needed in context.needs_input_grad])


cdef int refuse_unsaved(Context context) except -1:
    """What a user's Function keeps in another way has no history, and would count as a constant."""
    kind = context.function
    if getattr(kind, "backward_is_ops", False) and not kind.__module__.startswith("cysinga."):
        for name, value in vars(context).items():
            if isinstance(value, Tensor) and value._is_float:
                raise GradientError(
                    f"{kind.__name__}: create_graph cannot follow context.{name}; hand that tensor "
                    "to save_for_backward"
                )
    return 0
