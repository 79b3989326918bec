"""A copy of a model with int8 weights."""

import copy
from typing import Any, TypeVar

from cysinga._model.model import Model
from cysinga.layer._lora import LoRA
from cysinga.layer._quantized import in_int8

_Model = TypeVar("_Model", bound=Model)


def quantize(model: _Model) -> _Model:
    """A new model for inference, whose weights are int8 and take a quarter of the space.

    It covers `Linear`, `Embedding`, and `Conv2d` without groups, with a scale for each output.
    Their inputs are rounded to 16-bit integers as they come, so it needs no calibration data.
    Adapters of `add_lora` are merged first. The other layers are copied, and frozen.

    Raises:
        ValueError: If the model has none of those layers.

    Example:
        >>> net, x = cs.FeedForwardNet([layer.Linear(64, 10)]), np.ones((2, 64), np.float32)
        >>> np.allclose(cs.quantize(net).predict(x), net.predict(x), atol=0.02)
        True
    """
    if not isinstance(model, Model):
        raise TypeError(f"quantize: expected a Model, not {type(model).__name__}")
    with model._mode():
        model._require_built("quantize")
        layers = model._layers()
        adapters = [it for it in layers if type(it) is LoRA]
        inside = {id(part) for adapter in adapters for part in adapter._layers()[1:]}
        inside.update(map(id, model._unquantized()))
        # With these in its memo, deepcopy puts them in the place of the originals.
        copies: dict[int, Any] = {}
        for layer in layers:
            if id(layer) not in inside:
                found = in_int8(layer.merged() if type(layer) is LoRA else layer)
                copies |= {} if found is None else {id(layer): found}
        if not copies:
            raise ValueError(f"quantize: {model._title} has no Linear, Embedding or Conv2d layer")
        if model.optimizer is not None:
            copies[id(model.optimizer)] = None
        return copy.deepcopy(model, copies).freeze().eval()
