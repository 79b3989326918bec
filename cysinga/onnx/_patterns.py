"""Finding the operations that exporters spell out, so that each runs as one.

A pattern is matched by its form. Whether the shapes suit the fused operation is seen when it runs:
if not, it gives None, and the nodes run as they were written.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from cysinga import functional, tensor
from cysinga._core import is_float
from cysinga._ops.arguments import broadcast_shapes, broadcasts_to
from cysinga.onnx._graph import Graph, Node
from cysinga.onnx._operators.convolution import convolve
from cysinga.onnx._operators.reductions import log_softmax
from cysinga.onnx._operators.table import Array, Either, Operator, Value
from cysinga.tensor import Tensor

# A string names a value, which is the same wherever the name comes. A number is a constant. A
# tuple is an operator and its inputs, and a list has alternatives. "Op:name" names the node.
Pattern: TypeAlias = "str | float | tuple[Any, ...] | list[Any]"
# What a pattern's names stand for so far, and the positions of the nodes that it covers.
Match: TypeAlias = tuple[dict[str, Any], frozenset[int]]

FUSED: dict[str, Operator] = {}
_PATTERNS: dict[str, Pattern] = {}


def _fused(name: str, pattern: Pattern) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function's positional parameters are the pattern's values, and its keywords the nodes."""

    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        FUSED[name], _PATTERNS[name] = Operator(function, folds=False), pattern
        return function

    return enter


def _times(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


def _scalar(value: Value | None, rank: int) -> float | None:
    """A number that is known on the host, and adds no axes to something of this rank."""
    if value is None or isinstance(value, Tensor) or value.size != 1 or value.ndim > rank:
        return None
    return float(value.item())


_CENTRED = ("Sub", "x", ("ReduceMean:mean", "x", "mean_axes"))
_SQUARES = [("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED)]
_VARIANCE = ("ReduceMean:variance", _SQUARES, "variance_axes")
_NORMAL = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "eps")))
_SCALED = ("Mul", _NORMAL, "weight")


def _kept_axes(node: Mapping[str, Any], given: Value | None, rank: int) -> list[int]:
    """The axes of a reduction, counted from the end. There are none unless it keeps them."""
    if isinstance(given, Tensor) or not node["keepdims"]:
        return []
    axes = node.get("axes", []) if given is None else given.ravel().tolist()
    return sorted(a % rank - rank for a in axes) if all(-rank <= a < rank for a in axes) else []


@_fused("layer norm", [("Add", _SCALED, "bias"), _SCALED, _NORMAL])
def _layer_norm(
    x: Tensor,
    eps: Either,
    mean_axes: Either | None,
    variance_axes: Either | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    mean: Mapping[str, Any],
    variance: Mapping[str, Any],
) -> Tensor | None:
    axes, epsilon = _kept_axes(mean, mean_axes, x.ndim), _scalar(eps, x.ndim)
    if not axes or axes != _kept_axes(variance, variance_axes, x.ndim) or not x.size:
        return None
    if axes != list(range(-len(axes), 0)) or epsilon is None or not epsilon >= 0:
        return None
    shape = x.shape[axes[0] :]
    if all(each is None or each.shape == shape for each in (weight, bias)):
        return functional.layer_norm(x, shape, weight, bias, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


_SHIFTED = ("Sub", "x", ("ReduceMax:largest", "x", "largest_axes"))


@_fused("log softmax", ("Sub", _SHIFTED, ("Log", ("ReduceSum:total", ("Exp", _SHIFTED), "axes"))))
def _log_softmax(
    x: Tensor,
    largest_axes: Either | None,
    axes: Either | None,
    *,
    largest: Mapping[str, Any],
    total: Mapping[str, Any],
) -> Tensor | None:
    summed = _kept_axes(total, axes, x.ndim)
    if len(summed) != 1 or summed != _kept_axes(largest, largest_axes, x.ndim):
        return None
    return log_softmax(x, summed[0])


_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBE = [("Pow", "x", 3.0), ("Mul", ("Mul", "x", "x"), "x")]
_TANH = ("Tanh", ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))

_fused("gelu", _times("x", ("Add", _ERF, 1.0), 0.5))(lambda x: functional.gelu(x))
_fused("tanh gelu", _times("x", ("Add", _TANH, 1.0), 0.5))(lambda x: functional.gelu(x, "tanh"))
_fused("silu", ("Mul", "x", ("Sigmoid", "x")))(lambda x: functional.silu(x))

_PRODUCT = ("MatMul", [("Mul", "q", "q_factor"), "q"], [("Mul", "k", "k_factor"), "k"])
_SCORES = [("Div", _PRODUCT, "divisor"), ("Mul", _PRODUCT, "factor"), _PRODUCT]
_FILLED = [("Where", "hidden", "fill", _SCORES), ("Where", "seen", _SCORES, "fill"), _SCORES]
_SOFTMAX = ("Softmax:softmax", [("Add", _FILLED, "mask"), _FILLED])
_MAX_MASK_FILL = -1e30  # adding a score to this, or to anything lower, leaves it as it is


@_fused("attention", ("MatMul", [("Where", ("IsNaN", _SOFTMAX), "zero", _SOFTMAX), _SOFTMAX], "v"))
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    hidden: Tensor | None,
    seen: Tensor | None,
    fill: Either | None,
    q_factor: Either | None,
    k_factor: Either | None,
    factor: Either | None,
    divisor: Either | None,
    zero: Either | None,
    *,
    softmax: Mapping[str, Any],
) -> Tensor | None:
    """`k` comes transposed. Where every score of a row is -inf, this gives 0 and not NaN."""
    rank = max(q.ndim, k.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2 or softmax["axis"] not in (-1, rank - 1):
        return None
    if zero is not None and _scalar(zero, 2) != 0:
        return None
    if q.shape[-1] != k.shape[-2] or k.shape[-1] != v.shape[-2]:
        return None
    scores = (*broadcast_shapes("MatMul", q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
    if not all(x is None or broadcasts_to(x.shape, scores) for x in (mask, hidden, seen)):
        return None
    scale = 1.0
    for value, power in ((q_factor, 1), (k_factor, 1), (factor, 1), (divisor, -1)):
        if value is not None:
            if not (number := _scalar(value, 2)):
                return None
            scale *= number**power
    if (condition := seen if hidden is None else hidden) is not None:
        if not (lowest := _scalar(fill, 2)) or not lowest <= _MAX_MASK_FILL:
            return None
        rest = tensor.zeros((), q.dtype, device=q.device) if mask is None else mask
        choices = (rest, rest + lowest) if hidden is None else (rest + lowest, rest)
        mask = tensor.where(condition, *choices)
    return functional.scaled_dot_product_attention(q, k.mT, v, mask, scale=scale)


@_fused("linear", ("Add", ("MatMul", "x", "weight"), "bias"))
def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | None:
    if weight.ndim != 2 or bias.shape != weight.shape[1:] or x.shape[-1:] != weight.shape[:1]:
        return None
    return functional.linear(x, weight.T, bias)


@_fused("padded conv", ("Conv:conv", ("Pad:pad", "x", "widths", "fill", "axes"), "weight", "bias"))
def _padded_conv(
    x: Tensor,
    widths: Either | None,
    fill: Either | None,
    axes: Either | None,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv: Mapping[str, Any],
    pad: Mapping[str, Any],
) -> Tensor | None:
    """As in nets that come from TensorFlow, whose padding may be uneven."""
    is_zero = pad.get("value", 0) == 0 if fill is None else _scalar(fill, 1) == 0
    if isinstance(widths, Tensor) or axes is not None or pad["mode"] != "constant" or not is_zero:
        return None
    outer = pad["pads"] if widths is None else widths.ravel().tolist()
    own = conv.get("pads") or [0] * (2 * x.ndim - 4)
    if conv["auto_pad"] != "NOTSET" or not len(outer) == 2 * x.ndim == len(own) + 4:
        return None
    before, after = outer[: x.ndim], outer[x.ndim :]
    if min(*outer, *own) < 0 or any(before[:2] + after[:2]) or not x.size:
        return None
    pads = [a + b for a, b in zip(before[2:] + after[2:], own, strict=True)]
    return convolve(x, weight, bias, **{**conv, "pads": pads})


def fuse(graph: Graph, constants: Mapping[str, Array]) -> Graph:
    """The graph with a node of `FUSED` in place of each match."""
    nodes = [node.map_graphs(lambda body: fuse(body, constants)) for node in graph.nodes]
    for name, pattern in _PATTERNS.items():
        nodes = _Matcher(nodes, graph.outputs, constants).replaced(name, pattern)
    return graph._replace(nodes=nodes)


class _Matcher:
    def __init__(self, nodes: list[Node], kept: list[str], constants: Mapping[str, Array]) -> None:
        self._nodes, self._constants = nodes, constants
        self._producers = {node.outputs[0]: position for position, node in enumerate(nodes)}
        self._uses = Counter([*kept, *(name for node in nodes for name in node.reads())])

    def replaced(self, name: str, pattern: Pattern) -> list[Node]:
        """It goes from the end, so that it meets the longest form of a pattern first."""
        result: list[Node] = []
        absorbed: set[int] = set()
        for position, node in reversed(list(enumerate(self._nodes))):
            if position in absorbed:
                continue
            for match in self._matches(pattern, node.outputs[0], ({}, frozenset())):
                if self._is_closed(match, position):
                    absorbed |= match[1]
                    node = self._fused_node(name, node, match)
                    break
            result.append(node)
        return result[::-1]

    def _is_closed(self, match: Match, last: int) -> bool:
        """Whether nothing else needs the values that would no longer be made."""
        bound, members = match
        within = Counter(name for place in members for name in self._nodes[place].inputs)
        made = [self._nodes[place].outputs[0] for place in members - {last}]
        return all(self._uses[name] == within[name] and name not in bound.values() for name in made)

    def _fused_node(self, name: str, last: Node, match: Match) -> Node:
        (bound, members), parameters = match, FUSED[name].parameters.values()
        inputs = [bound.get(p.name, "") for p in parameters if p.kind < p.KEYWORD_ONLY]
        settings = {p.name: bound[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY}
        body = Graph([], [self._nodes[place] for place in sorted(members)], last.outputs)
        return last._replace(op=name, inputs=inputs, attributes=settings, graphs={"unfused": body})

    def _matches(self, pattern: Pattern, value: str, match: Match) -> Iterator[Match]:
        bound, members = match
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._matches(alternative, value, match)
        elif isinstance(pattern, str):
            if bound.get(pattern, value) == value:
                yield bound | {pattern: value}, members
        elif not isinstance(pattern, tuple):
            number = _scalar(self._constants.get(value), 0)
            if number is not None and math.isclose(number, pattern, rel_tol=1e-6):
                yield match
        elif (position := self._producers.get(value)) is not None:
            (op, _, label), node = pattern[0].partition(":"), self._nodes[position]
            if node.op != op or not (op == "IsNaN" or is_float(node.dtypes[0])):
                return
            if label and bound.get(label, node.attributes) is not node.attributes:
                return
            match = bound | {label: node.attributes} if label else bound, members | {position}
            inputs = node.inputs + [""] * (len(pattern) - 1 - len(node.inputs))
            orders = [inputs]
            if op in ("Add", "Mul"):  # first with a constant on the right, as patterns have it
                orders = [inputs, inputs[::-1]][:: -1 if inputs[0] in self._constants else 1]
            for order in orders:
                yield from self._all(pattern[1:], order, match)

    def _all(self, patterns: Sequence[Pattern], values: list[str], match: Match) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for found in self._matches(patterns[0], values[0], match):
            yield from self._all(patterns[1:], values[1:], found)
