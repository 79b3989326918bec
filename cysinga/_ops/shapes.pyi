from typing import Any

from numpy.typing import DTypeLike

from cysinga._core import Tensor

def sliced(x: Tensor, key: object) -> Any: ...
def permuted(x: Tensor, order: tuple[int, ...]) -> Tensor: ...
def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor | None: ...
def without_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor: ...
def reduce(
    kernel: str,
    x: Tensor,
    axes: tuple[int, ...],
    dtype: DTypeLike,
    centre: Tensor | None = None,
    divisor: float = 1,
    keepdims: bool = True,
) -> Tensor: ...
