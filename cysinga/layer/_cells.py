"""One step of a recurrent layer, for a loop that does more between the steps."""

import math
from typing import Any, ClassVar

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._ops import recurrence
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import LazyLayer, bind_sizes
from cysinga.layer._parameter import Parameter, Spec
from cysinga.tensor import Tensor


class _Cell(LazyLayer):
    _size_name = "input_size"
    _size_entries = (("weight_ih", 2),)
    _cell: ClassVar[recurrence.Cell]
    input_size: int | None

    def __init__(
        self,
        *sizes: int | None,
        input_size: int | None = None,
        hidden_size: int | None = None,
        bias: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        input_size, hidden_size = bind_sizes(
            self._title, sizes, input_size=input_size, hidden_size=hidden_size
        )
        self.hidden_size = validate.integer(self._title, "hidden_size", hidden_size)
        self.bias = validate.flag(self._title, "bias", bias)
        self._materialize(input_size)

    def _step(self, x: Tensor, states: list[Tensor | None]) -> list[Tensor]:
        layout = "(batch, features) or (features,)"
        x = self._input(x, -1, layout, ndim=1 if getattr(x, "ndim", 2) == 1 else 2)
        shape, ready = (*x.shape[:-1], self.hidden_size), []
        for state in states:
            state = tensor.zeros(shape, x.dtype, device=x.device) if state is None else state
            self._require_tensors(state)
            if state.shape != shape:
                raise ValueError(f"{self._title}: a state must be {shape}, not {state.shape}")
            ready.append(self._cast(state))
        projected = functional.linear(x, self.weight_ih, self.bias_ih)
        recurrent = functional.linear(ready[0], self.weight_hh, self.bias_hh)
        return recurrence.cell_step(self._cell, projected, recurrent, ready)

    def _create(self, size: int, device: Device | None) -> None:
        width, bound = self._cell.gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        default = initializer.Uniform(-bound, bound)

        def bias() -> Parameter | None:
            return self._parameter("bias", (width,), device, default) if self.bias else None

        self.weight_ih = self._parameter("weight", (width, size), device, default)
        self.weight_hh = self._parameter("weight", (width, self.hidden_size), device, default)
        self.bias_ih, self.bias_hh = bias(), bias()


@saveable
class GRUCell(_Cell):
    """One step of a `GRU`. The sizes and parameters are those of `LSTMCell`, with three gates.

    Example:
        >>> cell, h = layer.GRUCell(3, 8), None
        >>> for x in tensor.randn((5, 2, 3)):
        ...     h = cell(x, h)
        >>> h.shape
        (2, 8)
    """

    _cell = recurrence.GRU

    def forward(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        """From `x` (batch, input_size) and the state (batch, hidden_size), to the next state."""
        return self._step(x, [hx])[0]


@saveable
class LSTMCell(_Cell):
    """One step of an `LSTM`, which is far quicker for a whole sequence.

    Write ``LSTMCell(32, 128)``, or ``LSTMCell(128)`` to take `input_size` from the first input. It
    has `weight_ih` (4 * hidden_size, input_size), `weight_hh`, `bias_ih` and `bias_hh`.

    Example:
        >>> cell, state = layer.LSTMCell(3, 8), None
        >>> for x in tensor.randn((5, 2, 3)):
        ...     h, c = state = cell(x, state)
        >>> h.shape
        (2, 8)
    """

    _cell = recurrence.LSTM

    def forward(self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """From `x` (batch, input_size) and (h, c), each (batch, hidden_size), to the next pair."""
        if hx is not None and (not isinstance(hx, tuple | list) or len(hx) != 2):
            raise TypeError(f"{self._title}: hx must be the pair (h, c)")
        h, c = self._step(x, [None, None] if hx is None else list(hx))
        return h, c
