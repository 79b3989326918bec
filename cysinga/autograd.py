"""Gradients: switching recording off, asking for them, defining them and checking them."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from cysinga._core import Tensor
from cysinga._engine.autograd import GradientError, is_grad_enabled
from cysinga._engine.function import Function, enable_grad, no_grad
from cysinga._ops.checkpoint import checkpoint
from cysinga._ops.derivatives import as_tensors, grad, hessian, jacobian, jvp, vjp
from cysinga._ops.exchange import from_numpy, to_numpy

__all__ = [
    "Function",
    "GradientError",
    "checkpoint",
    "enable_grad",
    "grad",
    "gradcheck",
    "hessian",
    "is_grad_enabled",
    "jacobian",
    "jvp",
    "no_grad",
    "vjp",
]


def gradcheck(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Tensor | Sequence[object],
    *,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> bool:
    """Check the gradients of ``function(*inputs)`` against central differences.

    Every input with ``requires_grad`` must be float64. Each is moved along a few fixed random
    directions, so the cost does not grow with its size. Returns True, or raises `GradientError`.
    An input that the function holds itself, such as a layer's weight, is moved in place and back.

    Example:
        >>> x = tensor.randn((3, 4), tensor.float64, requires_grad=True)
        >>> autograd.gradcheck(functional.softmax, x)
        True
    """
    arguments: list[object] = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    checked = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad}
    if not checked:
        raise ValueError("gradcheck: no input has requires_grad=True")
    for place, x in checked.items():
        if x.dtype != np.float64:
            raise TypeError(f"gradcheck: input {place} is {x.dtype}; differences need float64")
        arguments[place] = x.detach()  # so that an input given twice is checked in each place
        arguments[place].requires_grad = True  # type: ignore[attr-defined]

    def float_outputs(values: list[object]) -> list[Tensor]:
        return [y for y in as_tensors("gradcheck", "results", function(*values)) if y._is_float]

    random = np.random.default_rng(0)
    outputs = float_outputs(arguments)
    if not outputs:
        raise ValueError("gradcheck: the function gives no float tensor")
    weights = [random.standard_normal(y.shape) for y in outputs]
    recorded = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    found = grad(
        [y for y, _ in recorded],
        [*(arguments[place] for place in checked), *checked.values()],  # type: ignore[list-item]
        [from_numpy(w, y.device) for y, w in recorded],
        retain_graph=True,
        allow_unused=True,
    )
    if recorded and all(gradient is None for gradient in found):
        warnings.warn("gradcheck: no gradient reaches any input, so none is checked", stacklevel=2)
    gradients = dict(zip(checked, found[: len(checked)], strict=True))
    # These are ignored as arguments, but the function holds them, as a layer does its parameters.
    held = {
        place: gradient
        for place, gradient in zip(checked, found[len(checked) :], strict=True)
        if gradient is not None and gradients[place] is None
    }

    @no_grad()
    def outputs_at(place: int, step: np.ndarray) -> list[np.ndarray]:
        x, original = checked[place], checked[place].clone()
        moved = original + from_numpy(step, x.device)
        if place not in held:
            given = [*arguments[:place], moved, *arguments[place + 1 :]]
            return [to_numpy(y) for y in float_outputs(given)]
        given = [checked[i].clone() if i in checked else it for i, it in enumerate(arguments)]
        try:
            x[...] = moved
            return [to_numpy(y) for y in float_outputs(given)]
        finally:
            x[...] = original

    for place, gradient in (gradients | held).items():
        x = checked[place]
        for direction in random.standard_normal((3, *x.shape)):
            ends = outputs_at(place, eps * direction), outputs_at(place, -eps * direction)
            rises = [(w * (high - low)).sum() for w, high, low in zip(weights, *ends, strict=True)]
            if place in held and not any(rises):  # it holds only what was once computed from it
                continue
            numerical = sum(rises) / (2 * eps)
            terms = np.zeros(()) if gradient is None else to_numpy(gradient) * direction
            # The terms may cancel by chance, so the tolerance goes by their size, not their sum's.
            allowed = atol + rtol * np.sqrt((terms**2).sum())
            if not (np.isfinite(allowed) and abs(terms.sum() - numerical) <= allowed):
                raise GradientError(
                    f"gradcheck: along a random direction of input {place}, backward gives "
                    f"{sum(terms.ravel().tolist()):.9g} and differences give {numerical:.9g}"
                )
    return True
