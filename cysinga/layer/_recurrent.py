"""Recurrent layers."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._ops import recurrence
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import LazyLayer, bind_sizes
from cysinga.layer._parameter import Spec
from cysinga.layer._sequence import SequenceLayer
from cysinga.tensor import Tensor

_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Recurrent(LazyLayer, SequenceLayer):
    """The stacking, directions and layouts that all cells have in common."""

    _size_name = "input_size"
    _size_entries = (("weight_ih_l0", 2),)
    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]] = ("h_0",)
    _run: Callable[..., tuple[Tensor, ...]]  # one direction of one layer
    input_size: int | None

    def __init__(
        self,
        *sizes: int | None,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        returns: Literal["sequence", "last"] | None = None,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        title = self._title
        input_size, hidden_size = bind_sizes(
            title, sizes, input_size=input_size, hidden_size=hidden_size
        )
        self.hidden_size = validate.integer(title, "hidden_size", hidden_size)
        self.num_layers = validate.integer(title, "num_layers", num_layers)
        self.bias = validate.flag(title, "bias", bias)
        self._set_batch_first(batch_first)
        self.dropout = validate.real(title, "dropout", dropout, high=1)
        if self.dropout and self.num_layers == 1:
            warnings.warn(
                f"{title}: dropout acts between layers, so with num_layers=1 it does nothing",
                stacklevel=3,
            )
        self.bidirectional = validate.flag(title, "bidirectional", bidirectional)
        if returns not in (None, "sequence", "last"):
            raise ValueError(f"{title}: returns must be 'sequence', 'last' or None: {returns!r}")
        self.returns = returns
        self._materialize(input_size)

    def forward(self, x: Tensor, hx: Any = None, *, lengths: Any = None) -> Any:
        """The top layer's output at every step, and the final state of every layer.

        Args:
            x: (steps, batch, input_size), or with `batch_first` (batch, steps, input_size). One
                sequence alone is (steps, input_size), and then nothing has a batch axis.
            hx: The initial state, (num_layers * directions, batch, hidden_size); zeros if None.
                An LSTM takes and returns a pair of them, (h, c).
            lengths: The number of real steps in each sample. The steps after them are padding:
                they leave the state as it is, and their output is 0.
        """
        if isinstance(x, Tensor) and x.ndim not in (2, 3):
            raise ValueError(f"{self._title}: expected {self._layout()}, not shape {x.shape}")
        x = self._input(x, -1, self._layout())
        batched = x.ndim == 3
        x = x[:, None] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        initial = self._initial_states(hx, x.shape[1:2] if batched else ())

        finals: list[list[Tensor]] = []
        for depth in range(self.num_layers):
            if depth:
                x = functional.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(depth):
                weights = [vars(self).get(role + suffix) for role in _ROLES]
                states = [state[len(finals)] for state in initial]
                y, *final = self._run(
                    x, *weights, *states, lengths=lengths, reverse=suffix.endswith("reverse")
                )
                outputs.append(y)
                finals.append(final)
            x = _concatenated(outputs)

        if self.returns == "last":
            last = _concatenated([final[0] for final in finals[-len(outputs) :]])
            return last if batched else last[0]
        x = x[:, 0] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        if self.returns == "sequence":
            return x
        join = tensor.stack if batched else tensor.concatenate
        joined = tuple(join(parts) for parts in zip(*finals, strict=True))
        return x, joined if len(joined) > 1 else joined[0]

    def _initial_states(self, hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
        if hx is None:
            return []
        names = self._state_names
        states = hx if len(names) > 1 else [hx]
        if not isinstance(states, tuple | list) or len(states) != len(names):
            raise TypeError(f"{self._title}: hx must be the pair ({', '.join(names)})")
        shape = (self.num_layers * (1 + self.bidirectional), *batch, self.hidden_size)
        for name, state in zip(names, states, strict=True):
            self._require_tensors(state)
            if state.shape != shape:
                raise ValueError(f"{self._title}: {name} must be {shape}, not {state.shape}")
        return [(state if batch else state[:, None]).as_type(self.dtype) for state in states]

    def _suffixes(self, depth: int) -> list[str]:
        return [f"_l{depth}", f"_l{depth}_reverse"][: 1 + self.bidirectional]

    def _create(self, size: int, device: Device | None) -> None:
        width, bound = self._gates * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        default = initializer.Uniform(-bound, bound)
        for depth in range(self.num_layers):
            shapes = [(width, size), (width, self.hidden_size), *[(width,)] * (2 * self.bias)]
            for suffix in self._suffixes(depth):
                for role, shape in zip(_ROLES, shapes, strict=False):
                    kind = role.partition("_")[0]
                    setattr(self, role + suffix, self._parameter(kind, shape, device, default))
            size = self.hidden_size * (1 + self.bidirectional)


def _concatenated(parts: list[Tensor]) -> Tensor:
    return tensor.concatenate(parts, -1) if len(parts) > 1 else parts[0]


@saveable
class RNN(Recurrent):
    """``h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`` at each step.

    `nonlinearity` may also be "relu". The other arguments are those of `LSTM`.

    Example:
        >>> rnn = layer.RNN(3, 8, nonlinearity="relu")
        >>> output, h = rnn(tensor.randn((5, 2, 3)))  # 5 steps of a batch of 2
        >>> output.shape, h.shape
        ((5, 2, 8), (1, 2, 8))
    """

    _gates = 1

    def __init__(
        self, *sizes: int | None, nonlinearity: Literal["tanh", "relu"] = "tanh", **options: Any
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(*sizes, **options)
        self.nonlinearity = nonlinearity

    def _run(self, *operands: Any, **options: Any) -> tuple[Tensor, ...]:
        return recurrence.rnn(*operands, nonlinearity=self.nonlinearity, **options)

    def _arguments(self) -> dict[str, Any]:
        shared = inspect.signature(Recurrent).parameters
        return {n: getattr(self, n) for n in shared if hasattr(self, n)} | super()._arguments()


@saveable
class GRU(Recurrent):
    """Gated recurrent units. The arguments are those of `LSTM`.

    At each step the reset and update gates `r` and `z` are sigmoids of the usual sums, and
    ``h = (1 - z) * tanh(x @ W_in.T + b_in + r * (h @ W_hn.T + b_hn)) + z * h``. The weights hold
    the gates in the order r, z, n.

    Example:
        >>> gru = layer.GRU(8, batch_first=True, bidirectional=True, returns="last")
        >>> gru(tensor.randn((2, 5, 3)), lengths=[5, 3]).shape  # one vector for each sequence
        (2, 16)
    """

    _gates = 3
    _run = staticmethod(recurrence.gru)


@saveable
class LSTM(Recurrent):
    """Long short-term memory: ``c = f * c + i * g`` and ``h = o * tanh(c)`` at each step.

    Write ``LSTM(32, 128)``, or ``LSTM(128)`` to take `input_size` from the first input. Layer k has
    `weight_ih_lk` (4 * hidden_size, its input size), `weight_hh_lk`, `bias_ih_lk` and `bias_hh_lk`,
    with the gates in the order i, f, g, o. All start uniform within ``1 / sqrt(hidden_size)``.

    Args:
        num_layers: How many are stacked, each reading the outputs of the one below.
        batch_first: Whether the input and output are (batch, steps, features). The default is
            steps first, as in PyTorch, but `fit`, `evaluate` and `predict` want it stated.
        dropout: In training, the probability of zeroing each output of every layer but the top one.
        bidirectional: Also run backward, with parameters that end in `_reverse`. The outputs of the
            two directions are concatenated.
        returns: For a FeedForwardNet, which passes one tensor on: "sequence" gives the output
            alone, and "last" the top layer's final h, (batch, directions * hidden_size).

    Example:
        >>> lstm = layer.LSTM(3, 8, num_layers=2, batch_first=True)
        >>> x = tensor.randn((4, 10, 3))
        >>> output, (h, c) = lstm(x[:, :6])
        >>> output.shape, h.shape
        ((4, 6, 8), (2, 4, 8))
        >>> output, (h, c) = lstm(x[:, 6:], (h, c))  # carry on from that state
        >>> output.shape
        (4, 4, 8)
    """

    _gates = 4
    _state_names = ("h_0", "c_0")
    _run = staticmethod(recurrence.lstm)
