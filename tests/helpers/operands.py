"""Seeded arguments for the operations: shapes, strides, dtypes and awkward values."""

import numpy as np

from cysinga import tensor

DTYPES = tuple(
    map(np.dtype, ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"])
)

# These cross the edges of the CPU's tiles (1,024 elements), tasks (32,768) and parts (65,536).
LARGE_SHAPES = (
    (140_003,), (2, 70_001), (45_001, 3), (263, 517), (67, 2_051), (1_031, 130), (9_001, 16),
    (3, 5, 9_001), (37, 41, 89), (4, 1_100, 31), (5, 3, 97, 101), (7, 33, 25, 24),
)  # fmt: skip


class Draw:
    """A source of arguments.

    `mode` is "small", "large", or "smooth": small float64 values, for finite differences.
    """

    def __init__(self, seed, mode="small"):
        self.random, self.mode = np.random.default_rng(seed), mode

    def int(self, low, high):
        """From `low` to `high`, inclusive."""
        return int(self.random.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def length(self, least=0):
        if self.mode == "large":
            return self.pick(17, 33, 64, 130)
        return max(least, self.pick(0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 9, 17))

    def shape(self, ndim=(0, 4), least=0):
        """`ndim` is a number of axes or a range of them. No axis is shorter than `least`."""
        fewest, most = (ndim, ndim) if isinstance(ndim, int) else ndim
        if self.mode == "large":
            return self.pick(*(shape for shape in LARGE_SHAPES if fewest <= len(shape) <= most))
        return tuple(self.length(least) for _ in range(self.int(fewest, most)))

    def part_of(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.flag():
            return shape
        return tuple(self.pick(1, n, n) for n in shape[self.int(0, len(shape)) :])

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axes(self, x):
        """None, one axis, or a tuple of them."""
        some = self.random.permutation(x.ndim)[: self.int(0, x.ndim)]
        some = tuple(int(axis) - self.pick(0, x.ndim) for axis in some)
        return self.pick(None, some, self.axis(x) if x.ndim else None)

    def dtype(self, kinds="buif"):
        if self.mode == "smooth" and "f" in kinds:
            return np.dtype("float64")
        return self.pick(*(dtype for dtype in DTYPES if dtype.kind in kinds))

    def values(self, shape, dtype, tame, domain):
        """Tame values are small quarters, so that sums of them are exact in any order."""
        if dtype.kind == "b":
            return self.random.random(shape) < self.pick(0.02, 0.5, 0.5, 0.98)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            ordinary = self.random.integers(max(limits.min, -6), 7, shape)
            odd = [limits.min, limits.max, limits.max - 1, limits.max // 3, 31, 32, 63, 64]
        elif self.mode == "smooth":
            return self.random.uniform(*domain, shape)
        elif tame:
            ordinary, odd = self.random.integers(-8, 9, shape) / 4, [np.nan, np.inf, -np.inf]
        else:
            ordinary = self.random.standard_normal(shape) * self.pick(0.01, 1, 1, 30)
            limits = np.finfo(dtype)
            odd = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 2.5, -3, 89, -104, 1e4]
            odd += [limits.max, -limits.max, limits.tiny, limits.smallest_subnormal]
        share = self.pick(0, 0.3) if not tame else self.pick(0, 0, 0, 1 / (ordinary.size + 1))
        if tame and (dtype.kind != "f" or tame == "finite"):
            share = 0
        odd = self.random.choice(np.array(odd, dtype), shape)
        return np.where(self.random.random(shape) < share, odd, np.asarray(ordinary, dtype))

    def array(self, shape=None, kinds="buif", *, tame=False, domain=(-2, 2), writable=False):
        """`kinds` are NumPy's letters, or a dtype. `domain` bounds the smooth values."""
        shape = self.shape() if shape is None else shape
        dtype = self.dtype(kinds) if isinstance(kinds, str) else kinds
        if not writable and self.int(0, 7) == 0:
            return np.broadcast_to(self.values(self.part_of(shape), dtype, tame, domain), shape)
        return self.scattered(np.asarray(self.values(shape, dtype, tame, domain)))

    def scattered(self, values):
        """The same values, perhaps with their axes permuted, reversed or spread out in memory."""
        if self.int(0, 2) == 0 or values.ndim == 0:
            return values
        order = self.random.permutation(values.ndim)
        steps = [self.pick(1, 1, 1, 1, -1, 2, -2) for _ in order]
        room = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        memory = np.ones(room, values.dtype)
        result = memory[tuple(slice(None, None, step) for step in steps)].transpose(order.argsort())
        result[...] = values
        return result

    def indices(self, shape, length):
        dtype = self.pick(np.int32, np.int64)
        return self.scattered(np.asarray(self.random.integers(-length, length, shape, dtype)))

    def number(self, kinds="buif", domain=(-2, 2)):
        if self.mode == "smooth":
            return float(self.random.uniform(*domain))
        choices = [0, 1, 2, 3, 7, np.int64(5)] + [True] * ("b" in kinds)
        return self.pick(*choices, *[0.5, -1.25, 0.1, np.float64(2.5)] * ("f" in kinds))

    def operands(self, count, kinds="buif", **options):
        """Arrays that broadcast together, of mixed dtypes. One of several may be a number."""
        shape, dtype = self.shape(), self.dtype(kinds)
        shapes = [shape] + [self.part_of(shape) for _ in range(count - 1)]
        values = [self.array(each, self.pick(dtype, kinds), **options) for each in shapes]
        if count > 1 and self.int(0, 3) == 0:
            values[-1] = self.number(kinds, options.get("domain", (-2, 2)))
        return [values[place] for place in self.random.permutation(count)]


def as_tensors(value, device=None):
    """`value` with each array in it replaced by a tensor with the same values and strides."""
    if isinstance(value, list | tuple):
        return type(value)(as_tensors(part, device) for part in value)
    if not isinstance(value, np.ndarray):
        return value
    if value.size == 0:
        return tensor.from_numpy(value, device)
    steps = [stride // value.itemsize for stride in value.strides]
    reaches = [(length - 1) * step for length, step in zip(value.shape, steps, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    memory = np.ones(sum(map(abs, reaches)) + 1, value.dtype)
    np.lib.stride_tricks.as_strided(memory[first:], value.shape, value.strides)[...] = value
    return tensor.from_numpy(memory, device)._view(value.shape, steps, first)


def leaves(value, kind):
    """The instances of `kind` in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in leaves(part, kind)]
    return [value] if isinstance(value, kind) else []
