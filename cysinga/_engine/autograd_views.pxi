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
    backward_is_ops = True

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

    cdef Tensor copy_like_base(self, Tensor gradient):
        cdef Tensor whole = self.like_base(gradient)
        launch("copy", (whole,), (gradient,))
        return whole

    def among_zeros(self, Tensor gradient):
        cdef Tensor whole = self.like_base(gradient)
        shape = tuple([n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides)])
        launch("copy", (whole,), (0,))
        total = sum_to(gradient, shape, gradient.dtype)
        launch("copy", (whole._view(shape, self.strides, self.shift),), (total,))
        return whole

    def part_of(self, Tensor gradient):
        if gradient._strides != self.base_strides:
            gradient = self.copy_like_base(gradient)
        return copy_of(gradient._view(self.shape, self.strides, self.shift))

    def without_part(self, Tensor gradient):
        cdef Tensor whole = self.copy_like_base(gradient)
        launch("copy", (whole._view(self.shape, self.strides, self.shift),), (0,))
        return whole


class AsStrided:
    backward_is_ops = True

    @staticmethod
    def backward(context, Tensor gradient):
        return linear_map(context.info.among_zeros, context.info.part_of, gradient)


class CopySlices:
    backward_is_ops = True

    @staticmethod
    def backward(context, Tensor gradient):
        info, (wants_base, wants_source) = context.info, context.needs_input_grad
        if info is None:
            return None, gradient
        return (
            linear_map(info.without_part, info.without_part, gradient) if wants_base else None,
            linear_map(info.part_of, info.among_zeros, gradient) if wants_source else None,
        )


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
