"""Copies between devices. The core sends any "copy" here whose operands are on two of them."""

from typing import Any

from cysinga._core import Tensor, bind, copy_of, empty_like, host_device, launch


def _copy_across(target: Tensor, source: Tensor) -> None:
    """Only dense bytes travel. They are gathered before, and converted and spread after."""
    host = host_device()
    if host not in (source.device, target.device):
        source = copy_of(source, None, host)
    fits = source.dtype is target.dtype and source.shape == target.shape and target._is_dense
    if not (source._same_layout(target) if fits else source._is_dense):
        like = target if fits else source
        gathered = empty_like(like, None, source.device)
        launch("copy", (gathered,), (source,))
        source = gathered
    landing = target if fits else empty_like(source, None, target.device)
    if source.size:
        gpu: Any = source.device if target.device is host else target.device
        (gpu._download if target.device is host else gpu._upload)(landing, source)
    if landing is not target:
        launch("copy", (target,), (landing,))


bind("_copy_across", _copy_across)
