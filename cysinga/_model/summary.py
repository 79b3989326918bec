"""A table of a model's layers, shapes and parameter counts."""

from collections.abc import Callable
from typing import Any

from cysinga._engine.pytree import tree_leaves
from cysinga.layer import Layer, Parameter
from cysinga.layer._tree import members, walk
from cysinga.tensor import Tensor


def output_shapes(model: Layer, input_shape: Any, dtype: Any) -> dict[int, str]:
    """Build the model. Returns the shapes that each layer, by its id, gave meanwhile."""
    shapes: dict[int, str] = {}

    def hooked(layer: Layer) -> Callable[..., Any]:
        forward = layer.forward

        def hook(*inputs: Any, **named: Any) -> Any:
            outputs = forward(*inputs, **named)
            found = (x.shape for x in tree_leaves(outputs) if isinstance(x, Tensor))
            shapes.setdefault(id(layer), " ".join(map(str, found)))
            return outputs

        return hook

    layers = [layer for layer in model._layers() if "forward" not in vars(layer)]
    try:
        for layer in layers:
            vars(layer)["forward"] = hooked(layer)
        model.build(input_shape, dtype)
        return shapes
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def layer_rows(model: Layer, outputs: dict[int, str]) -> tuple[list[list[str]], str]:
    """A row for each layer that has parameters of its own or no layers below it, and the totals."""
    rows = [["layer", "type", "output", "weights", "parameters"]]
    counted: dict[int, Parameter] = {}
    for name, layer in [("", model), *walk(model)]:
        if not isinstance(layer, Layer):
            continue
        parts = [part for _, part in members(layer)]
        own = [part for part in parts if isinstance(part, Parameter)]
        if not own and any(isinstance(part, Layer) for part in parts):
            continue
        count = sum(parameter.size for parameter in own if id(parameter) not in counted)
        counted.update((id(parameter), parameter) for parameter in own)
        frozen = own and not any(parameter.requires_grad for parameter in own)
        rows.append(
            [
                name or "(model)",
                type(layer).__name__ + (", frozen" if frozen else ""),
                outputs.get(id(layer), ""),
                " ".join(str(parameter.shape) for parameter in own),
                "shared" if own and not count else f"{count:,}",
            ]
        )
    if not outputs:
        rows = [row[:2] + row[3:] for row in rows]
    total = sum(parameter.size for parameter in counted.values())
    trained = sum(parameter.size for parameter in counted.values() if parameter.requires_grad)
    size = sum(state.size * state.dtype.itemsize for state in model._cached_tree().tensors)
    shown = f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size:,} bytes"
    return rows, f"{total:,} parameters, {trained:,} trainable, {shown}"
