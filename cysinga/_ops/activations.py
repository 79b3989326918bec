"""The activations that only networks use. The work is done by rows of the table."""

from typing import Literal

from cysinga._core import Tensor
from cysinga._engine.op import hinted
from cysinga._ops import table
from cysinga._ops.arguments import one_axis, require_floats, require_tensor
from cysinga._ops.views import narrow, reshape
from cysinga._utils.validate import real_number


def _checked(name: str, x: Tensor) -> Tensor:
    require_tensor(name, x)
    return x


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """``x * P(X < x)`` for a standard normal X, or its approximation by tanh.

    The result has the shape of `x`.

    Args:
        approximate: "tanh" is the form that GPT-2 uses.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.gelu(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.046, 0.0, 0.841, 4.0]
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return (table.gelu if approximate == "none" else table.gelu_tanh)(_checked("gelu", x))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and ``negative_slope * x`` elsewhere.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.leaky_relu(x, 0.25)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.5, 0.0, 1.0, 4.0]
    """
    slope = real_number("leaky_relu", "negative_slope", negative_slope)
    return table.leaky_relu(_checked("leaky_relu", x), slope)


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with slopes that can be learned: one in all, or one for each index of axis 1.

    `x` is (batch, channels, ...), and `weight` is (1,) or (channels,).

    Example:
        >>> x = tensor.full((1, 2, 3), -4.0)
        >>> functional.prelu(x, tensor.from_numpy([0.25, 0.5]).as_type(x.dtype)).tolist()
        [[[-1.0, -1.0, -1.0], [-2.0, -2.0, -2.0]]]
    """
    require_floats("prelu", x=x, weight=weight)
    if weight.shape in ((), (1,)):
        return table.leaky_relu(x, reshape(weight, ()))
    if weight.shape != x.shape[1:2]:
        raise ValueError(
            f"prelu: weight of shape {weight.shape} does not match the channels of x of shape "
            f"{x.shape}"
        )
    return table.leaky_relu(x, reshape(weight, (-1,) + (1,) * (x.ndim - 2)))


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.elu(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.865, 0.0, 1.0, 4.0]
    """
    return table.elu(_checked("elu", x), real_number("elu", "alpha", alpha))


def selu(x: Tensor) -> Tensor:
    """``1.0507 * elu(x, 1.6733)``, which keeps a mean of 0 and a variance of 1.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.selu(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-1.52, 0.0, 1.051, 4.203]
    """
    return table.selu(_checked("selu", x))


def silu(x: Tensor) -> Tensor:
    """``x * sigmoid(x)``, also known as swish.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.silu(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.238, 0.0, 0.731, 3.928]
    """
    return table.silu(_checked("silu", x))


def mish(x: Tensor) -> Tensor:
    """``x * tanh(softplus(x))``.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.mish(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.253, 0.0, 0.865, 3.997]
    """
    return table.mish(_checked("mish", x))


def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, without overflow.

    The result has the shape of `x`.

    Args:
        beta: A larger one brings it closer to `relu`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.softplus(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [0.127, 0.693, 1.313, 4.018]
    """
    beta = real_number("softplus", "beta", beta)
    if beta == 0:
        raise ValueError("softplus: beta must not be 0")
    return table.softplus(x) if beta == 1 else table.softplus(table.multiply(x, beta)) / beta


def softsign(x: Tensor) -> Tensor:
    """``x / (1 + abs(x))``.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.softsign(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.667, 0.0, 0.5, 0.8]
    """
    return table.softsign(_checked("softsign", x))


def logsigmoid(x: Tensor) -> Tensor:
    """``log(sigmoid(x))``, accurate even where the sigmoid rounds to 0.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.logsigmoid(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-2.127, -0.693, -0.313, -0.018]
    """
    return table.log_sigmoid(_checked("logsigmoid", x))


def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`x` limited to a range. Unlike `tensor.clip`, it has no gradient at the ends.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.hardtanh(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-1.0, 0.0, 1.0, 1.0]
    """
    low = real_number("hardtanh", "min_val", min_val)
    high = real_number("hardtanh", "max_val", max_val)
    if not low <= high:
        raise ValueError(f"hardtanh: min_val {low} is above max_val {high}")
    return table.hardtanh(_checked("hardtanh", x), low, high)


def relu6(x: Tensor) -> Tensor:
    """``min(max(x, 0), 6)``.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.relu6(x * 2)
        >>> tensor.to_numpy(y).round(3).tolist()
        [0.0, 0.0, 2.0, 6.0]
    """
    return table.hardtanh(_checked("relu6", x), 0, 6)


def hardsigmoid(x: Tensor) -> Tensor:
    """``relu6(x + 3) / 6``.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.hardsigmoid(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [0.167, 0.5, 0.667, 1.0]
    """
    return table.hardsigmoid(_checked("hardsigmoid", x))


def hardswish(x: Tensor) -> Tensor:
    """``x * hardsigmoid(x)``.

    The result has the shape of `x`.

    Example:
        >>> x = tensor.from_numpy([-2.0, 0.0, 1.0, 4.0])
        >>> y = functional.hardswish(x)
        >>> tensor.to_numpy(y).round(3).tolist()
        [-0.333, 0.0, 0.667, 4.0]
    """
    return table.hardswish(_checked("hardswish", x))


@hinted
def glu(x: Tensor, axis: int = -1) -> Tensor:
    """``a * sigmoid(b)``, where a and b are the halves of `x` along `axis`.

    Example:
        >>> functional.glu(tensor.from_numpy([4.0, 6.0, 0.0, 0.0])).tolist()
        [2.0, 3.0]
    """
    require_floats("glu", x=x)
    axis = one_axis("glu", axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"glu: axis {axis} of shape {x.shape} has no two halves")
    return narrow(x, axis, 0, half) * table.sigmoid(narrow(x, axis, half, half))
