"""Einstein summation, as a series of batched matrix products."""

import itertools
import math
import re
from collections import Counter

from cysinga._core import Tensor, promote_types
from cysinga._engine.op import ALL, composite
from cysinga._ops.arguments import require_tensor
from cysinga._ops.copies import as_type
from cysinga._ops.products import matmul
from cysinga._ops.reductions import sum
from cysinga._ops.views import diagonal, reshape, squeeze, transpose

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_BROADCAST_LABELS = "".join(map(chr, range(0x3B1, 0x3B1 + 16)))  # Greek, so they clash with none

Labelled = tuple[Tensor, str]


def einsum(subscripts: str, *operands: Tensor) -> Tensor:
    """NumPy's ``einsum``, with ``...``, repeated labels and implicit output.

    Operands are contracted in pairs, the pair with the smallest result first.

    Example:
        >>> q, k = tensor.ones((8, 5, 16)), tensor.ones((8, 7, 16))
        >>> tensor.einsum("bqe,bke->bqk", q, k).shape
        (8, 5, 7)
    """
    for operand in operands:
        require_tensor("einsum", operand, "each operand")
    terms, output = _parse(subscripts, operands)
    dtype = promote_types(*(operand.dtype for operand in operands))
    return contraction(terms, output, *(as_type(x, dtype) for x in operands))


@composite("einsum", upcast=ALL)
def contraction(terms: list[str], output: str, *operands: Tensor) -> Tensor:
    factors = list(map(_diagonals, operands, terms))
    lengths = _lengths(factors)
    factors = [_without_broadcast_axes(x, labels, lengths) for x, labels in factors]

    def needed_besides(*places: int) -> set[str]:
        return set(output).union(*(f[1] for place, f in enumerate(factors) if place not in places))

    def size_of(pair: tuple[int, int]) -> int:
        labels = set(factors[pair[0]][1] + factors[pair[1]][1]) & needed_besides(*pair)
        return math.prod(lengths[label] for label in labels)

    while len(factors) > 1:
        first, second = min(itertools.combinations(range(len(factors)), 2), key=size_of)
        needed = needed_besides(first, second)
        factors[first] = _contract(factors[first], factors.pop(second), needed, lengths)
    return _arranged(_summed_to(factors[0], set(output)), output)


def _parse(subscripts: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """One label for each axis of each operand, and of the result."""
    if not isinstance(subscripts, str):
        raise TypeError(
            f"einsum: the subscripts come first, as a string, not {type(subscripts).__name__}"
        )
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not all(_TERM.fullmatch(term) for term in (*terms, output)):
        raise ValueError(f"einsum: {subscripts!r} is not letters, commas, '...' and '->'")
    if len(terms) != len(operands):
        raise ValueError(
            f"einsum: {subscripts!r} has {len(terms)} terms for {len(operands)} operands"
        )
    widest = 0
    for place, (term, operand) in enumerate(zip(terms, operands, strict=True)):
        spare = operand.ndim - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ValueError(f"einsum: {term!r} does not fit shape {operand.shape}")
        terms[place] = term.replace("...", _BROADCAST_LABELS[:spare][::-1])
        widest = max(widest, spare)
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    output = output.replace("...", _BROADCAST_LABELS[:widest][::-1])
    if len(set(output)) != len(output) or not set(output) <= set("".join(terms)):
        raise ValueError(f"einsum: the output of {subscripts!r} repeats a label or has a new one")
    return terms, output


def _diagonals(x: Tensor, labels: str) -> Labelled:
    for label in sorted(set(labels)):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise ValueError(
                    f"einsum: {label!r} is both {x.shape[first]} and {x.shape[second]} long"
                )
            x, labels = diagonal(x, 0, first, second), labels.replace(label, "", 2) + label
    return x, labels


def _lengths(factors: list[Labelled]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for x, labels in factors:
        for label, length in zip(labels, x.shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length not in (1, lengths[label]):
                name = "..." if label in _BROADCAST_LABELS else label
                raise ValueError(f"einsum: {name!r} is both {lengths[label]} and {length} long")
    return lengths


def _without_broadcast_axes(x: Tensor, labels: str, lengths: dict[str, int]) -> Labelled:
    axes = [axis for axis, label in enumerate(labels) if x.shape[axis] != lengths[label]]
    return squeeze(x, axes), "".join(label for axis, label in enumerate(labels) if axis not in axes)


def _summed_to(factor: Labelled, needed: set[str]) -> Labelled:
    x, labels = factor
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    kept = "".join(label for label in labels if label in needed)
    return as_type(sum(x, axes), x.dtype) if axes else x, kept


def _arranged(factor: Labelled, order: str) -> Tensor:
    return transpose(factor[0], [factor[1].index(label) for label in order])


def _contract(a: Labelled, b: Labelled, needed: set[str], lengths: dict[str, int]) -> Labelled:
    a, b = _summed_to(a, needed | set(b[1])), _summed_to(b, needed | set(a[1]))
    batch = "".join(label for label in a[1] if label in b[1] and label in needed)
    inner = "".join(label for label in a[1] if label in b[1] and label not in needed)
    rows = "".join(label for label in a[1] if label not in b[1])
    columns = "".join(label for label in b[1] if label not in a[1])

    def matrices(factor: Labelled, *groups: str) -> Tensor:
        shape = [math.prod(lengths[label] for label in group) for group in groups]
        return reshape(_arranged(factor, "".join(groups)), shape)

    left, right = matrices(a, batch, rows, inner), matrices(b, batch, inner, columns)
    result = matmul(left, right) if inner else left * right
    labels = batch + rows + columns
    return reshape(result, [lengths[label] for label in labels]), labels
