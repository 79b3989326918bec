"""Edits to the graph of both passes, which decide what the forward one saves for the backward."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cysinga._torch import internals
from cysinga._torch.lowering import (
    describe,
    is_item,
    is_view,
    name_of,
    named_arguments,
    rule_for,
    with_ancestors,
)

aten = torch.ops.aten

# Their gradients read their inputs, as the second argument.
_ACTIVATIONS = ("gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "silu")
_ACTIVATION_GRADIENTS = tuple(f"aten::{name}_backward" for name in _ACTIVATIONS)
_WORTH_RECOMPUTING = 1 << 18  # elements


def rewrite(graph: Any) -> None:
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            graph.erase_node(node)
        elif _is(node, "aten::constant_pad_nd"):
            _fold_padding(node)
        elif _is(node, *_ACTIVATION_GRADIENTS):
            _normalize_again(node)
    copies: dict[Node, Node] = {}
    for node in list(filter(internals.is_backward, graph.nodes)):
        _recompute_inputs(node, copies)
    graph.eliminate_dead_code(is_impure_node=lambda node: node.is_impure(impure_random=False))


def _is(node: Any, *names: str) -> bool:
    return isinstance(node, Node) and name_of(node.target) in names and rule_for(node) is not None


def _insert(before: Node, function: Callable[..., Any], arguments: Any, like: Node) -> Node:
    """A node in the same pass as `before`, whose value is like that of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, tuple(arguments))
    node.meta = {key: value for key, value in before.meta.items() if key != "cysinga"}
    node.meta["val"] = like.meta["val"]
    return node


def _is_cheap(node: Node) -> bool:
    """Whether it is a view, or a large result of one pass over what is saved in any case."""
    if is_view(node):
        return True
    if is_item(node):
        return node.args[1] == 0 and _is_cheap(node.args[0])
    if not _is(node, "aten::native_layer_norm", *(f"aten::{name}" for name in _ACTIVATIONS)):
        return False
    x = node.args[0]
    is_saved = any(
        _is(it, "aten::native_layer_norm_backward", *_ACTIVATION_GRADIENTS) for it in x.users
    )
    return is_saved and math.prod(describe(x).shape) >= _WORTH_RECOMPUTING


def _recompute_inputs(node: Node, copies: dict[Node, Node]) -> None:
    """Saving the base of a view lets it keep our layout. The rest is to save memory: eager mode
    frees activations as it makes gradients, where a segment holds both."""

    def is_wanted(x: Node) -> bool:
        return x not in copies and not internals.is_backward(x) and _is_cheap(x)

    for each in with_ancestors(node, is_wanted):
        arguments, keywords = map_arg((each.args, each.kwargs), lambda x: copies.get(x, x))
        if each is not node:
            copies[each] = _insert(node, each.target, arguments, each)
        copies.get(each, node).args, copies.get(each, node).kwargs = arguments, keywords


def normalized(x: Any, weight: Any, bias: Any, mean: Any, scale: Any) -> Any:
    return torch.batch_norm(x, weight, bias, mean, scale**-2, False, 0, 0, False)


def _normalize_again(gradient: Node) -> None:
    """Batch norm's own gradient is about to read its input, so its output need not be saved."""
    y = gradient.args[1]
    while _is(y, "aten::clone"):  # as an activation in place makes
        y = y.args[0]
    if not (is_item(y) and _is(norm := y.args[0], "aten::_native_batch_norm_legit_functional")):
        return
    items = {user.args[1]: user for user in norm.users}
    if y is items.get(0) and 1 in items and 2 in items:
        x, weight, bias = norm.args[:3]
        # Eager mode does not save the bias, so it may change before backward.
        bias = bias and _insert(norm, aten.clone.default, (bias,), bias)
        again = _insert(gradient, normalized, (x, weight, bias, items[1], items[2]), y)
        gradient.update_arg(1, again)


def _padded(x: Any, geometry: Sequence[Any]) -> Any:
    _, pads, _, extra, _ = geometry
    widths = [
        n for pad, more in zip(pads[::-1], extra[::-1], strict=True) for n in (pad, pad + more)
    ]
    return aten.constant_pad_nd(x, widths), widths


def padded_convolution(x: Any, weight: Any, bias: Any, geometry: Sequence[Any]) -> Any:
    """`geometry` is the strides, padding, dilations, more padding at the ends, and groups."""
    stride, _, dilation, _, groups = geometry
    padded, _ = _padded(x, geometry)
    return aten.convolution(padded, weight, bias, stride, [0], dilation, False, [0], groups)


def padded_convolution_backward(
    g: Any, x: Any, weight: Any, geometry: Sequence[Any], wanted: Sequence[bool]
) -> Any:
    stride, _, dilation, _, groups = geometry
    padded, widths = _padded(x, geometry)
    settings = stride, [0], dilation, False, [0], groups, wanted
    dx, *others = aten.convolution_backward(g, padded, weight, [len(weight)], *settings)
    return aten.constant_pad_nd(dx, [-n for n in widths]) if wanted[0] else None, *others


def _is_visible(node: Node) -> bool:
    """Whether the caller may have its memory, as an input or a result."""
    while is_view(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    aliases = [node]
    for alias in aliases:
        aliases += [x for x in alias.users if x.op == "output" or is_view(x)]
    return rule_for(node.args[0] if is_item(node) else node) is None or any(
        x.op == "output" for x in aliases
    )


def _fold_padding(pad: Node) -> None:
    """Models that come from TensorFlow pad with zeros, unevenly, and then convolve."""
    x, widths, value = named_arguments(pad)[0].values()
    axes, users = len(describe(pad).shape) - 2, list(pad.users)
    if not (value == 0 and axes in (1, 2) and len(widths) == 2 * axes and users):
        return
    if not all(isinstance(n, int) and n >= 0 for n in widths) or len(users) > 2:
        return
    conv, *gradients = users
    if gradients and _is_visible(x):  # which may be written to, unlike the padded copy
        return
    if not _is(conv, "aten::convolution") or any(pad is each for each in conv.args[1:3]):
        return
    _, weight, bias, stride, padding, dilation, is_transposed, _, groups = conv.args
    before, after = widths[-2::-2], widths[::-2]
    extra = list(map(operator.sub, after, before))
    if is_transposed or len(padding) != axes or min(extra) < 0:
        return
    geometry = stride, list(map(operator.add, padding, before)), dilation, extra, groups
    for gradient in gradients:
        if not _is(gradient, "aten::convolution_backward"):
            return
        items = [item for item in gradient.users if item.args[1] == 0]
        crops = [user for item in items for user in item.users]
        if not all(
            _is(x, "aten::constant_pad_nd") and [-n for n in x.args[1]] == widths for x in crops
        ):
            return
        arguments = gradient.args[0], x, gradient.args[2], geometry, gradient.args[-1]
        folded = _insert(gradient, padded_convolution_backward, arguments, gradient)
        gradient.replace_all_uses_with(folded)
        for crop in crops:
            folded.meta["val"] = crop.meta["val"], *folded.meta["val"][1:]
            crop.replace_all_uses_with(_insert(crop, operator.getitem, (folded, 0), crop))
    conv.replace_all_uses_with(_insert(conv, padded_convolution, (x, weight, bias, geometry), conv))
