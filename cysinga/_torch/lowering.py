"""Finding the rule for a node of a graph, and making of it a function on our tensors."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from cysinga._core import Tensor, compute_dtype
from cysinga._engine.op import upcast
from cysinga._ops.arguments import DType, bool_
from cysinga._ops.copies import as_type
from cysinga._ops.views import broadcast_to
from cysinga._torch import internals
from cysinga._torch.aten import RULES, Rule
from cysinga._torch.aten.table import Traced
from cysinga._torch.sharing import OUR_DTYPES, traced

_UNKNOWN = object()
_rules: MutableMapping[Node, Rule | None] = weakref.WeakKeyDictionary()


class Call(NamedTuple):
    """The arguments hold the nodes whose values they stand for."""

    node: Any
    function: Callable[..., Any]
    arguments: Any
    keywords: Any


def name_of(target: Any) -> str:
    if (schema := internals.schema_of(target)) is not None:
        return f"{schema.name}.{schema.overload_name}".removesuffix(".")
    name = getattr(target, "__name__", str(target))
    return f"cysinga::{name}" if getattr(target, "__module__", "").startswith("cysinga") else name


def is_number(node: Node) -> bool:
    value = node.meta.get("val")
    return internals.is_symbolic(value) or isinstance(value, int | float)


def describe(value: Any) -> Any:
    """A value or a node's, with a Traced for each tensor, or else with _UNKNOWN."""
    if isinstance(value, Node):
        if "cysinga" not in value.meta:
            value.meta["cysinga"] = map_aggregate(value.meta.get("val", _UNKNOWN), describe)
        return value.meta["cysinga"]
    if isinstance(value, torch.Tensor):
        return traced(value) or _UNKNOWN
    if internals.is_symbolic(value):
        return _UNKNOWN if internals.hint(value) is None else internals.hint(value)
    return _UNKNOWN if isinstance(value, complex) else value


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and not isinstance(value, Traced):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def named_arguments(node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
    """The positional and the keyword-only arguments, by name and with their defaults."""
    schema = internals.schema_of(node.target)
    if schema is None:
        return dict(inspect.signature(node.target).bind(*node.args).arguments), {}
    named: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for place, each in enumerate(schema.arguments):
        given = node.args[place : place + 1] or [node.kwargs.get(each.name, each.default_value)]
        named[each.kwarg_only][each.name] = given[0]
    return named


@functools.cache
def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


def rule_for(node: Node) -> Rule | None:
    """None if PyTorch has to run it."""
    if node not in _rules:
        _rules[node] = _find_rule(node)
    return _rules[node]


def _find_rule(node: Node) -> Rule | None:
    rule = RULES.get(name_of(node.target)) if node.op == "call_function" else None
    if rule is None:
        return None
    positional, keywords = named_arguments(node)
    given = {name: map_aggregate(x, describe) for name, x in (positional | keywords).items()}
    inputs, results = _leaves(list(given.values())), _leaves(describe(node))
    if any(x is _UNKNOWN for x in inputs + results) or keywords.get("pin_memory"):
        return None
    if rule.kind != "view":
        # What a sum or a product of nothing gives is PyTorch's to say.
        tensors = [x for x in inputs if isinstance(x, Traced)]
        if not _is_exempt(node) and any(0 in x.shape for x in tensors + results[:1] if x):
            return None
        dtype = getattr(results[0], "dtype", None)
        dtype = _promoted_dtype(node, dtype) if rule.kind == "pointwise" else dtype
        if dtype is not None and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if any(type(x) is int and not limits.min <= x <= limits.max for x in inputs):
                return None  # PyTorch wraps the number
        # A result with gaps keeps them only for `as_strided`, or for the caller, to see.
        has_gaps = any(isinstance(x, Traced) and x.order is None for x in results)
        if has_gaps and not all(map(_computes, node.users)):
            return None
    if rule.when is None:
        return rule
    given["result"], names = results[0], _parameters(rule.when)
    wanted = given if "arguments" in names else {n: given[n] for n in names if n in given}
    return rule if rule.when(**wanted) else None


def _is_exempt(node: Node) -> bool:
    """These are given empty tensors in ordinary use, or no tensor comes of them."""
    names = "aten::cat", "aten::native_batch_norm_backward"
    is_empty = isinstance(first := _leaves(describe(node))[0], Traced) and 0 in first.shape
    return is_number(node) or (name_of(node.target) in names and not is_empty)


def _computes(node: Node) -> bool:
    rule = RULES.get(name_of(node.target))
    return rule is not None and rule.kind != "view"


def lower(node: Node) -> Call:
    """Of a node that has a rule, takes an item, or does arithmetic on numbers."""
    rule = RULES.get(name_of(node.target))
    if rule is None:
        return Call(node, node.target, node.args, node.kwargs)
    positional, keywords = named_arguments(node)
    result, function = describe(node), rule.function
    keywords["dtype"] = getattr(_leaves(result)[0], "dtype", None)
    if rule.kind == "pointwise":
        scales = name_of(node.target) in ("aten::mul.Tensor", "aten::div.Tensor")
        function = _on_promoted(function, _promoted_dtype(node, keywords["dtype"]), scales)
    elif rule.kind == "compute" and any(map(_has_16_bits, node.all_input_nodes)):
        function = _on_upcast(function)
    if rule.kind != "view" and not is_number(node):
        function = _with_dtypes(function, result)
    return Call(node, function, tuple(positional.values()), {k: keywords[k] for k in rule.keywords})


def _has_16_bits(node: Node) -> bool:
    found = describe(node)
    return isinstance(found, Traced) and found.dtype is not compute_dtype(found.dtype)


def _promoted_dtype(node: Node, result: DType | None) -> DType | None:
    if "logical" in name_of(node.target):
        return None
    if result is not bool_ or len(node.args) != 2:
        return None if result is bool_ else result

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Node) or is_number(x):
            return describe(x)
        return torch.empty((1,) * x.meta["val"].ndim, dtype=x.meta["val"].dtype, device="meta")

    return OUR_DTYPES.get(torch.result_type(*map(stand_in, node.args)))


def _on_promoted(
    function: Callable[..., Any], dtype: DType | None, scales: bool
) -> Callable[..., Any]:
    """If it `scales`, a single factor or divisor is not rounded to 16 bits."""

    def run(*arguments: Any, **keywords: Any) -> Tensor:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        # The gradient of a mean stays a broadcast, and so leaves the layout to other operands.
        is_repeated = len(tensors) == 1 and 0 in tensors[0]._strides
        operands: list[Any] = []
        for x in arguments:
            if isinstance(x, Tensor):
                x = x[tuple([slice(None if n else 1) for n in x._strides])] if is_repeated else x
                if dtype is not None:
                    is_factor = scales and operands and x.size == 1
                    x = as_type(x, compute_dtype(dtype) if is_factor else dtype)
            operands.append(x)
        y: Tensor = function(*operands, **keywords)
        return broadcast_to(y, tensors[0].shape) if is_repeated else y

    return run


def _on_upcast(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        operands = [upcast(x) if isinstance(x, Tensor) else x for x in arguments]
        return function(*operands, **keywords)

    return run


def _with_dtypes(function: Callable[..., Any], result: Any) -> Callable[..., Any]:
    if isinstance(result, Traced):
        return lambda *given, **named: as_type(function(*given, **named), result.dtype)

    def run(*arguments: Any, **keywords: Any) -> list[Tensor | None]:
        pairs = zip(function(*arguments, **keywords), result, strict=True)
        return [None if y is None or like is None else as_type(y, like.dtype) for y, like in pairs]

    return run


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Whether it is one that we have a rule for."""
    if is_item(node):
        return is_view(node.args[0])
    return (rule := rule_for(node)) is not None and rule.kind == "view"


def is_computation(node: Node) -> bool:
    return node.op == "call_function" and not (is_item(node) or is_number(node) or is_view(node))


def with_ancestors(node: Node, is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The wanted nodes that lead to it, in the graph's order, and then itself."""
    found, pending = {node}, [node]
    while pending:
        more = {x for x in pending.pop().all_input_nodes if x not in found and is_wanted(x)}
        found |= more
        pending += more
    return sorted(found)
