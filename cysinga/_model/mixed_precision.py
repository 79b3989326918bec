"""Training with activations of 16 bits, while the weights, sums and the loss stay in float32."""

from typing import Any

from cysinga._engine.op import autocast_dtype, undo_autocast
from cysinga._engine.pytree import tree_map
from cysinga.opt import LBFGS, DistOpt, Optimizer
from cysinga.opt._loss_scale import LossScale
from cysinga.tensor import Tensor


def require_compatible(optimizer: Optimizer | None, name: str | None) -> None:
    if name == "float16" and isinstance(optimizer, LBFGS):
        raise ValueError("compile: LBFGS cannot skip a step that overflows; use bfloat16")
    if name == "float16" and isinstance(optimizer, DistOpt) and any(optimizer._compression):
        raise ValueError(
            "compile: DistOpt's compression would carry an overflow of float16 into later steps; "
            "use mixed precision in bfloat16"
        )


def set_loss_scale(optimizer: Optimizer, name: str | None) -> None:
    """Only float16 needs one. It is part of the optimizer's state, and so of a checkpoint."""
    optimizer._loss_scale = (optimizer._loss_scale or LossScale()) if name == "float16" else None


def in_float32(outputs: Any) -> Any:
    if autocast_dtype() is None:
        return outputs
    return tree_map(lambda x: undo_autocast(x) if isinstance(x, Tensor) else x, outputs, data=True)
