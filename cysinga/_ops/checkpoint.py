"""Activation checkpointing: computing a part of the forward pass again, in place of keeping it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from cysinga._core import Tensor, copy_of, host_device, launch
from cysinga._engine import parallel
from cysinga._engine.autocast import autocast
from cysinga._engine.autograd import GradientError, Region, is_grad_enabled
from cysinga._engine.op import autocast_dtype
from cysinga._engine.pytree import tree_leaves
from cysinga._ops.random import random_state

_Result = TypeVar("_Result")
_recomputing = ContextVar("recomputing", default=False)
is_recomputing = _recomputing.get
layers_built = ContextVar("layers_built", default=0)  # their draws would not be made again


def checkpoint(function: Callable[..., _Result], /, *inputs: Any, **named: Any) -> _Result:
    """``function(*inputs, **named)``, whose activations are not kept: backward calls it again.

    That call draws the same random numbers, and leaves batch norm's running statistics alone. It
    must take the same path as the first. Any other side effect happens twice.

    Example:
        >>> block = cs.FeedForwardNet([layer.Linear(4, 64), layer.Dropout(), layer.Linear(64, 4)])
        >>> autograd.checkpoint(block, tensor.randn((8, 4))).sum().backward()
        >>> block[0].weight.grad.shape
        (64, 4)
    """
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function or a layer, not {function!r}")
    if not is_grad_enabled():
        return function(*inputs, **named)
    tensors = [x for x in tree_leaves((inputs, named)) if isinstance(x, Tensor)]
    versions = [x._memory._version for x in tensors]
    states = [random_state(device) for device in {x.device for x in tensors} or [host_device()]]
    at_start, dtype = [copy_of(state) for state in states], autocast_dtype()
    per_rank = parallel.active is not None and parallel.active.per_rank_rng

    def rerun() -> None:
        if versions != [x._memory._version for x in tensors]:
            raise GradientError("checkpoint: an input has since been changed in place")
        latest = [copy_of(state) for state in states]
        _overwrite(states, at_start)
        try:
            with _as_recomputation(), autocast(dtype), parallel.rng(per_rank=per_rank):
                function(*inputs, **named)
        finally:
            _overwrite(states, latest)

    built = layers_built.get()
    result = Region(rerun).run(lambda: function(*inputs, **named))
    if layers_built.get() == built:
        return result
    with _as_recomputation():
        return checkpoint(function, *inputs, **named)


@contextmanager
def _as_recomputation() -> Iterator[None]:
    token = _recomputing.set(True)
    try:
        yield
    finally:
        _recomputing.reset(token)


def _overwrite(states: list[Tensor], values: list[Tensor]) -> None:
    for state, value in zip(states, values, strict=True):
        launch("copy", (state,), (value,))
