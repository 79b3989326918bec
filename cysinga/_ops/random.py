"""Seeded random numbers. A generator's state is a tensor on its device, which kernels advance."""

import math
import secrets

from numpy.typing import DTypeLike

from cysinga._core import (
    Device,
    Tensor,
    as_dtype,
    compute_dtype,
    copy_of,
    empty,
    empty_like,
    host_device,
    is_float,
    launch,
)
from cysinga._engine import parallel
from cysinga._engine.op import primitive
from cysinga._ops import table
from cysinga._ops.arguments import (
    Shape,
    ShapeLike,
    bool_,
    finfo,
    float32,
    float64,
    int64,
    method,
    require_floats,
    require_tensor,
)
from cysinga._ops.checks import require_none
from cysinga._ops.copies import as_type, assign
from cysinga._ops.elementwise import fit_number
from cysinga._ops.pointwise import where
from cysinga._ops.scans import cumsum
from cysinga._ops.sorting import argsort, bisect, first_indices
from cysinga._ops.spatial import require_layout
from cysinga._utils.validate import real_number, whole_number

GENERATORS: list[Device] = [host_device()]  # the devices in use. Each counts its own draws

_BLOCK_BYTES, _BLOCK_COUNTERS = 1024, 64  # the kernels draw whole blocks


def seed(value: int) -> None:
    """Restart the random numbers of fills, initializers, dropout and shuffling from `value`.

    Example:
        >>> cs.seed(7)
        >>> first = tensor.rand(3).tolist()
        >>> cs.seed(7)
        >>> tensor.rand(3).tolist() == first
        True
    """
    key = whole_number("seed", "the seed", value, least=0)
    if key >= 2**64:
        raise ValueError(f"seed: the seed must be below 2**64, not {key}")
    for device in GENERATORS:
        _restart(device, key - 2**64 * (key >= 2**63))


def _restart(device: Device, key: int) -> None:
    if device._random_state is None:
        device._random_state = empty(2, int64, device)
    device._random_state[0] = key
    device._random_state[1] = 0


def add_generator(device: Device) -> None:
    """Start a newly opened device's generator from the seed."""
    if (state := host_device()._random_state) is not None:
        _restart(device, int(state[0]))
    GENERATORS.append(device)


def random_state(device: Device) -> Tensor:
    """The key and the counter of its generator, which the system seeds if nobody has."""
    if device._random_state is None:
        seed(secrets.randbits(64))
    state: Tensor = device._random_state
    return state


@primitive("draw")
def _draw(
    kernel: str, result: Tensor, ints: Shape, reals: tuple[float, ...], per_rank: bool = False
) -> Tensor:
    """With `per_rank`, ranks that train together get different numbers."""
    launch(kernel, (result, _generator(result.device, per_rank)), (), ints, reals)
    return result


def _generator(device: Device, per_rank: bool) -> Tensor:
    state, ranks = random_state(device), parallel.active
    if ranks is not None and (per_rank or ranks.per_rank_rng):
        state = ranks.generator_on(device)
    return state


def _floats(
    kernel: str, shape: ShapeLike, dtype: DTypeLike, device: Device | None, *reals: float
) -> Tensor:
    dtype = as_dtype(dtype)
    if not is_float(dtype):
        raise TypeError(f"{kernel}: the dtype must be a float, not {dtype}")
    drawn = _draw(kernel, empty(shape, compute_dtype(dtype), device), (), reals)
    values = as_type(drawn, dtype)
    if kernel == "uniform" and values is not drawn:  # rounding may have reached the open end
        values = where(values >= reals[1], reals[0], values)
    return values


def _finite(name: str, role: str, value: float) -> float:
    number = real_number(name, role, value)
    if not math.isfinite(number):
        raise ValueError(f"{name}: {role} must be finite, not {number}")
    return number


@method
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Fill `x` evenly from ``[low, high)``, and return `x`."""
    require_floats("uniform", x=x)
    low, high = _finite("uniform", "low", low), _finite("uniform", "high", high)
    if low > high:
        raise ValueError(f"uniform: low {low} is above high {high}")
    if max(-low, high) > float(finfo(x.dtype).max):
        raise ValueError(f"uniform: {low} to {high} is out of range for {x.dtype}")
    values = _floats("uniform", x.shape, x.dtype, x.device, low, high)
    return assign("uniform", x, values, initializing=True)


@method
def gaussian(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fill `x` from a normal distribution, and return `x`."""
    require_floats("gaussian", x=x)
    mean, std = _finite("gaussian", "mean", mean), _finite("gaussian", "std", std)
    if std < 0:
        raise ValueError(f"gaussian: std must not be negative, unlike {std}")
    values = _floats("gaussian", x.shape, x.dtype, x.device, mean, std)
    return assign("gaussian", x, values, initializing=True)


@method
def bernoulli(x: Tensor, p: float = 0.5) -> Tensor:
    """Fill `x` with ones, each with probability `p`, and zeros. Returns `x`."""
    require_tensor("bernoulli", x)
    if not 0 <= real_number("bernoulli", "p", p) <= 1:
        raise ValueError(f"bernoulli: p must be from 0 to 1, not {p}")
    return assign("bernoulli", x, rand(x.shape, float64, device=x.device) < p, initializing=True)


def rand(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    *,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Values drawn evenly from ``[0, 1)``."""
    result = _floats("uniform", shape, dtype, device, 0, 1)
    result.requires_grad = requires_grad
    return result


def randn(
    shape: ShapeLike,
    dtype: DTypeLike = float32,
    *,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Values drawn from the standard normal distribution.

    Example:
        >>> x = tensor.randn((100, 100))
        >>> round(x.std().item(), 1)
        1.0
    """
    result = _floats("gaussian", shape, dtype, device, 0, 1)
    result.requires_grad = requires_grad
    return result


def randint(
    low: int, high: int, shape: ShapeLike, dtype: DTypeLike = int64, *, device: Device | None = None
) -> Tensor:
    """Integers drawn evenly from ``[low, high)``."""
    low = whole_number("randint", "low", low)
    last = whole_number("randint", "high", high, least=low + 1) - 1
    if as_dtype(dtype) is bool_ and not 0 <= low <= last <= 1:
        raise ValueError(f"randint: {low} to {last} is out of range for bool")
    for end in (low, last):
        fit_number("randint", fit_number("randint", end, int64), dtype)
    return as_type(_draw("integers", empty(shape, int64, device), (low, last), ()), dtype)


def permutation(count: int, *, device: Device | None = None) -> Tensor:
    """The integers below `count`, in random order."""
    count = whole_number("permutation", "count", count, least=0)
    return argsort(randint(0, 2**63, count, device=device))


@method
def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """int64 indices along the last axis, each drawn with a chance in proportion to its weight.

    (..., n) gives (..., num_samples). Without `replacement`, no index comes twice in a row of them.

    Example:
        >>> sorted(tensor.from_numpy([0.5, 0.0, 7.0]).multinomial(2).tolist())
        [0, 2]
    """
    require_floats("multinomial", weights=weights)
    count = whole_number("multinomial", "num_samples", num_samples, least=1)
    if not weights.ndim or weights.shape[-1] < (1 if replacement else count):
        raise ValueError(f"multinomial: weights of shape {weights.shape} have too few to draw from")
    weights, shape = weights.detach(), (*weights.shape[:-1], count)
    with_repeats = replacement or count == 1
    totals = cumsum(as_type(weights, float64), -1) if with_repeats else None
    total = weights.max(-1, keepdims=True) if totals is None else totals[..., -1:]
    is_short = total == 0 if with_repeats else (weights > 0).sum(-1, keepdims=True) < count
    problem = (
        "multinomial: weights must be finite and not negative, with at least "
        f"{1 if with_repeats else count} above 0 in each row"
    )
    is_wrong = ~(weights.min(-1, keepdims=True) >= 0) | ~table.isfinite(total) | is_short
    require_none(is_wrong, lambda _: ValueError(problem))
    if totals is not None:
        return bisect(totals, rand(shape, float64, device=weights.device) * total, "right")
    # Each index waits an exponential time at the rate of its weight, and the first ones win.
    times = -table.log1p(-rand(weights.shape, float64, device=weights.device)) / weights
    return first_indices(times, weights.ndim - 1, count, False)


def dropout_noise(result: Tensor) -> Tensor:
    return _draw("uniform", result, (), (0, 1), True)


@primitive("skip_noise")
def skip_noise(nbytes: int, device: Device) -> Tensor:
    """Advance as `dropout_noise` would for this much, and give the state from before."""
    state = _generator(device, True)
    before, counter = copy_of(state), state[1]
    counter += -(-nbytes // _BLOCK_BYTES) * _BLOCK_COUNTERS
    return before


def noise_from(generator: Tensor, result: Tensor) -> Tensor:
    """What `skip_noise` passed over."""
    launch("uniform", (result, copy_of(generator)), (), (), (0, 1))
    return result


def _dropout(name: str, x: Tensor, p: float, training: bool, axes: int = 0) -> Tensor:
    """With `axes`, the number of spatial ones, whole channels are dropped."""
    require_floats(name, x=x)
    if axes and x.ndim == 1 + axes and name != "dropout2d":  # PyTorch's takes that for signals
        return _dropout(name, x[None], p, training, axes)[0]
    if axes:
        require_layout(name, x, axes)
    if not 0 <= real_number(name, "p", p) <= 1:
        raise ValueError(f"{name}: p must be from 0 to 1, not {p}")
    if not training or p == 0:
        return x
    dtype = compute_dtype(x.dtype)
    noise = empty(x.shape[:2] + (1,) * axes, dtype, x.device) if axes else empty_like(x, dtype)
    return as_type(table.drop(x, dropout_noise(noise), p), x.dtype)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """In training, zero each element with probability `p`; scale the rest by ``1 / (1 - p)``.

    Example:
        >>> functional.dropout(tensor.ones(1000), 0.75).max().item()
        4.0
        >>> functional.dropout(tensor.ones(3), 0.75, training=False).tolist()
        [1.0, 1.0, 1.0]
    """
    return _dropout("dropout", x, p, training)


def dropout1d(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of (batch, channels, length).

    Example:
        >>> y = functional.dropout1d(tensor.ones((4, 8, 5)))
        >>> (y.min(2) == y.max(2)).all().item()
        True
    """
    return _dropout("dropout1d", x, p, training, axes=1)


def dropout2d(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of (batch, channels, height, width).

    Example:
        >>> y = functional.dropout2d(tensor.ones((4, 8, 5, 5)))
        >>> (y.min((2, 3)) == y.max((2, 3))).all().item()
        True
    """
    return _dropout("dropout2d", x, p, training, axes=2)


def dropout3d(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of (batch, channels, depth, height, width).

    Example:
        >>> y = functional.dropout3d(tensor.ones((4, 8, 2, 5, 5)))
        >>> (y.min((2, 3, 4)) == y.max((2, 3, 4))).all().item()
        True
    """
    return _dropout("dropout3d", x, p, training, axes=3)
