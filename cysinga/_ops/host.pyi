from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cysinga._core import Device, Tensor

def borrow(array: np.ndarray[Any, Any]) -> Tensor: ...
def borrow_at(
    address: int,
    dtype: DTypeLike,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    owner: object,
    read_only: bool,
    device: Device,
) -> Tensor: ...
def is_read_only(tensor: Tensor) -> bool: ...
def to_capsule(tensor: Tensor, place: tuple[int, int], versioned: bool, copied: bool) -> object: ...
def from_capsule(capsule: object, device_at: Callable[[tuple[int, int]], Device]) -> Tensor: ...
