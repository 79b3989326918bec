"""NumPy's results under this project's promotion rules, and how closely they must be met."""

import numpy as np
from operands import DTYPES

from cysinga import tensor


def result_type(*operands, floats=False):
    arrays = [x for x in operands if isinstance(x, np.ndarray)]
    numbers = [np.asarray(x).dtype.kind for x in operands if np.isscalar(x)]
    dtype = max((x.dtype for x in arrays), key=DTYPES.index, default=DTYPES[0])
    if dtype == np.int8 and any(x.dtype == np.uint8 for x in arrays):
        dtype = np.dtype("int32")
    if dtype.kind != "f" and (floats or "f" in numbers):
        return np.dtype("float32")
    return np.dtype("int64") if dtype.kind == "b" and "i" in numbers else dtype


def promoted(function, *, floats=False, precise=True, skip=0):
    """`function` on operands of their common dtype; floats are computed in float64 if `precise`.

    The first `skip` arguments are not operands.
    """

    def reference(*arguments, **options):
        dtype = result_type(*arguments[skip:], floats=floats)
        working = np.dtype("float32") if dtype == np.float16 else dtype
        wide = np.float64 if precise and dtype.kind == "f" else working
        operands = [
            x if x is None else np.asarray(x).astype(working).astype(wide) for x in arguments[skip:]
        ]
        result = function(*arguments[:skip], *operands, **options)
        return np.asarray(result).astype(working).astype(dtype)

    return reference


def in_floats(function):
    return promoted(function, floats=True)


def total(function, *, floats=False):
    """A reduction in 64 bits. Floats keep their dtype; integers give int64, or float32."""

    def reference(x, *arguments, **options):
        dtype = x.dtype if x.dtype.kind == "f" else np.dtype("float32" if floats else "int64")
        wide = x.astype("float64" if dtype.kind == "f" else "int64")
        return np.asarray(function(wide, *arguments, **options)).astype(dtype)

    return reference


def assert_matches(found, expected, ulps=0, slack=0):
    """The same structure, shapes and dtypes, and values within `ulps` units in the last place.

    `slack` allows that many epsilons more, for results that come of cancellation.
    """
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for part, expected_part in zip(found, expected, strict=True):
            assert_matches(part, expected_part, ulps, slack)
        return
    assert isinstance(found, tensor.Tensor)
    found, expected = tensor.to_numpy(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    right = found == expected
    if expected.dtype.kind == "f" and not right.all():
        with np.errstate(all="ignore"):
            size = np.abs(expected)
            unit = np.maximum(size - np.nextafter(size, -size), np.spacing(size / 2) * 2)
            allowed = ulps * unit.astype(float) + slack * float(np.finfo(expected.dtype).eps)
            right |= np.isfinite(expected) & (np.abs(found.astype(float) - expected) <= allowed)
        right |= np.isnan(found) & np.isnan(expected)
    if not right.all():
        where = tuple(map(int, np.argwhere(~right)[0])) if right.ndim else ()
        raise AssertionError(
            f"{(~right).sum()} of {right.size} differ; at {where}, "
            f"{found[where]!r} should be {expected[where]!r}"
        )
