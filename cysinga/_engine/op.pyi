from collections.abc import Callable, Container
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeAlias, TypeVar, overload

import numpy as np

from cysinga._core import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tracer: TypeAlias = Callable[[Op[..., Any], tuple[Any, ...]], Any]

OPS: dict[str, Op[..., Any]]
ALL: range

class Op(Generic[_P, _R]):
    __name__: str
    kind: Literal["result", "view", "write"]
    forward: Callable[..., Any] | None
    upcast: Container[int] | None
    composite: Callable[_P, _R] | None
    @overload
    def __init__(
        self,
        name: str,
        forward: Callable[Concatenate[Any, _P], _R],
        backward: Callable[..., Any],
        *,
        composite: Callable[..., _R] | None = None,
        upcast: Container[int] | None = None,
        supports: Callable[..., bool] | None = None,
        activations: tuple[int, ...] = (),
        autocasts: bool = False,
        backward_is_ops: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, forward: Callable[_P, _R], backward: Any, *, kind: Literal["view"]
    ) -> None: ...
    @overload
    def __init__(
        self, name: str, forward: Callable[_P, _R], *, kind: str = ..., **options: Any
    ) -> None: ...
    def __call__(self, *arguments: _P.args, **_: _P.kwargs) -> _R: ...
    def redispatch(self, arguments: tuple[Any, ...], *, decompose: bool = False) -> _R: ...

def hinted(function: _Function) -> _Function: ...
def primitive(name: str, **options: Any) -> Callable[[Callable[_P, _R]], Op[_P, _R]]: ...
def composite(name: str, **options: Any) -> Callable[[Callable[_P, _R]], Op[_P, _R]]: ...
def set_tracer(new: _Tracer | None) -> _Tracer | None: ...
def upcast(x: Tensor) -> Tensor: ...
def autocast(x: Tensor) -> Tensor: ...
def autocast_dtype() -> np.dtype[Any] | None: ...
def set_autocast_dtype(dtype: np.dtype[Any] | None) -> np.dtype[Any] | None: ...
def undo_autocast(x: Tensor) -> Tensor: ...
