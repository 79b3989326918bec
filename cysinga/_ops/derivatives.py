"""Asking for gradients, Jacobians and Hessians."""

from collections.abc import Callable, Sequence
from typing import Any

from cysinga._core import Tensor
from cysinga._engine.autograd import GradientError, compute_gradients
from cysinga._engine.function import enable_grad
from cysinga._ops.backward import starting_gradient
from cysinga._ops.copies import as_type
from cysinga._ops.creation import count_up, ones_like, zeros, zeros_like
from cysinga._ops.joining import stack
from cysinga._ops.views import reshape

Tensors = Tensor | Sequence[Tensor]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of `outputs` by each of `inputs`, as a tuple. No ``grad`` attribute changes.

    `grad_outputs` weighs each output, and may be left out for outputs of one element. An input
    that the outputs do not depend on is an error or, with `allow_unused`, gives None. With
    `create_graph` the gradients have a history, and can be differentiated in their turn.

    Example:
        >>> x = tensor.from_numpy(3.0, requires_grad=True)
        >>> (dx,) = autograd.grad(x**2, x)
        >>> dx.item(), x.grad
        (6.0, None)
        >>> (slope,) = autograd.grad(x**3, x, create_graph=True)
        >>> autograd.grad(slope, x)[0].item()
        18.0
    """
    outputs, inputs = as_tensors("grad", "outputs", outputs), as_tensors("grad", "inputs", inputs)
    if grad_outputs is None:
        grad_outputs = [None] * len(outputs)
    elif not isinstance(grad_outputs, list | tuple):
        grad_outputs = [grad_outputs]  # type: ignore[list-item]
    if len(grad_outputs) != len(outputs):
        raise ValueError(f"grad: {len(grad_outputs)} grad_outputs for {len(outputs)} outputs")
    for place, tensor in enumerate(inputs):
        if not tensor.requires_grad:
            raise GradientError(f"grad: input {place} does not have requires_grad=True")
    starts = [starting_gradient("grad", y, dy) for y, dy in zip(outputs, grad_outputs, strict=True)]
    gradients = compute_gradients(
        outputs, starts, inputs, retain_graph or create_graph, create_graph
    )
    for place, gradient in enumerate(gradients):
        if gradient is None and not allow_unused:
            raise GradientError(
                f"grad: the outputs do not depend on input {place}; allow_unused=True gives None"
            )
    return tuple(gradients)


def as_tensors(name: str, role: str, values: Any) -> list[Tensor]:
    found = list(values) if isinstance(values, list | tuple) else [values]
    if not all(isinstance(value, Tensor) for value in found):
        raise TypeError(f"{name}: the {role} must be a Tensor or a sequence of them")
    return found


class _Call:
    """A function's results, from inputs that each have a history of their own."""

    def __init__(
        self, name: str, function: Callable[..., Tensors], inputs: Tensors, create_graph: bool
    ) -> None:
        self._name, self._given, self._create_graph = name, inputs, create_graph
        self.inputs = list(map(self._tracked, as_tensors(name, "inputs", inputs)))
        self._returned = function(*self.inputs)
        self.outputs = as_tensors(name, "results", self._returned)

    def _tracked(self, x: Tensor) -> Tensor:
        if not x._is_float:
            raise TypeError(f"{self._name}: only floats have derivatives, not {x.dtype}")
        if self._create_graph and x.requires_grad:
            return reshape(x, x.shape)
        x = x.detach()
        x.requires_grad = True
        return x

    def vectors(self, given: Tensors | None, like: list[Tensor]) -> list[Tensor]:
        if given is None and [x.size for x in like] == [1]:
            return [ones_like(like[0])]
        found = [] if given is None else as_tensors(self._name, "vector", given)
        if (shapes := [v.shape for v in found]) != (wanted := [x.shape for x in like]):
            raise ValueError(f"{self._name}: v must have the shapes {wanted}, not {shapes}")
        return [as_type(v, x.dtype) for v, x in zip(found, like, strict=True)]

    def by_input(self, values: Sequence[Any]) -> Any:
        return values[0] if isinstance(self._given, Tensor) else tuple(values)

    def by_output(self, values: Sequence[Any]) -> Any:
        return values[0] if isinstance(self._returned, Tensor) else tuple(values)

    def results(self) -> Any:
        return self.by_output([y if self._create_graph else y.detach() for y in self.outputs])


def _pulled_back(
    outputs: list[Tensor], vectors: list[Tensor], inputs: list[Tensor], create_graph: bool
) -> list[Tensor]:
    """Zeros stand for an input that has no effect."""
    used = [place for place, y in enumerate(outputs) if y.requires_grad]
    ends = [outputs[place] for place in used], [vectors[place] for place in used]
    found = compute_gradients(*ends, inputs, True, create_graph)
    return [zeros_like(x) if dx is None else dx for x, dx in zip(inputs, found, strict=True)]


@enable_grad()
def vjp(
    function: Callable[..., Tensors],
    inputs: Tensors,
    v: Tensors | None = None,
    *,
    create_graph: bool = False,
) -> tuple[Any, Any]:
    """``function(*inputs)``, and `v` times its Jacobian, which has the shapes of the inputs.

    `v` has the shapes of the results, and may be left out for a single number.

    Example:
        >>> x = tensor.from_numpy([1.0, 2.0])
        >>> y, product = autograd.vjp(lambda x: x * x[0], x, tensor.ones_like(x))
        >>> y.tolist(), product.tolist()
        ([1.0, 2.0], [4.0, 1.0])
    """
    call = _Call("vjp", function, inputs, create_graph)
    found = _pulled_back(call.outputs, call.vectors(v, call.outputs), call.inputs, create_graph)
    return call.results(), call.by_input(found)


@enable_grad()
def jvp(
    function: Callable[..., Tensors],
    inputs: Tensors,
    v: Tensors | None = None,
    *,
    create_graph: bool = False,
) -> tuple[Any, Any]:
    """``function(*inputs)``, and its derivative along `v`, which has the shapes of the results.

    `v` has the shapes of the inputs, and may be left out for a single number. It takes two
    backward passes.

    Example:
        >>> x = tensor.from_numpy([1.0, 2.0])
        >>> autograd.jvp(lambda x: x * x[0], x, tensor.ones_like(x))[1].tolist()
        [2.0, 3.0]
    """
    call = _Call("jvp", function, inputs, create_graph)
    # A vjp is linear in its vector, so its gradient by that is the product from the other side.
    starts = [zeros(y.shape, y.dtype, device=y.device, requires_grad=True) for y in call.outputs]
    pulled = _pulled_back(call.outputs, starts, call.inputs, True)
    found = _pulled_back(pulled, call.vectors(v, call.inputs), starts, create_graph)
    return call.results(), call.by_output(found)


@enable_grad()
def jacobian(
    function: Callable[..., Tensors], inputs: Tensors, *, create_graph: bool = False
) -> Any:
    """Every derivative of ``function(*inputs)``, in the shape ``(*result.shape, *input.shape)``.

    Several results, or several inputs, give a tuple; both give ``found[result][input]``. It takes
    a backward pass for each element of the results.

    Example:
        >>> autograd.jacobian(lambda x: x * x[0], tensor.from_numpy([1.0, 2.0])).tolist()
        [[2.0, 0.0], [2.0, 1.0]]
    """
    call, blocks = _Call("jacobian", function, inputs, create_graph), []
    for y in call.outputs:
        places = reshape(count_up(y.size, y.device), y.shape)
        rows = [
            _pulled_back([y], [as_type(places == place, y.dtype)], call.inputs, create_graph)
            for place in range(y.size)
        ]
        stacked = [
            stack(row[n] for row in rows) if rows else zeros(0, x.dtype, device=x.device)
            for n, x in enumerate(call.inputs)
        ]
        pairs = zip(stacked, call.inputs, strict=True)
        blocks.append(call.by_input([reshape(block, y.shape + x.shape) for block, x in pairs]))
    return call.by_output(blocks)


def hessian(function: Callable[..., Tensor], inputs: Tensors, *, create_graph: bool = False) -> Any:
    """The second derivatives of one number, in the shape ``(*input.shape, *input.shape)``.

    Several inputs give ``found[input][input]``.

    Example:
        >>> autograd.hessian(lambda x: x[0] * x[1] ** 2, tensor.from_numpy([1.0, 3.0])).tolist()
        [[0.0, 6.0], [6.0, 2.0]]
    """

    def gradient(*tracked: Tensor) -> Tensors:
        outputs = as_tensors("hessian", "result", function(*tracked))
        if [y.size for y in outputs] != [1]:
            shapes = [y.shape for y in outputs]
            raise ValueError(f"hessian: the function must give one number, not shapes {shapes}")
        found = _pulled_back(outputs, [ones_like(outputs[0])], list(tracked), True)
        return found[0] if isinstance(inputs, Tensor) else found

    return jacobian(gradient, inputs, create_graph=create_graph)
