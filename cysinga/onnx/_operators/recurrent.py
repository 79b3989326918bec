"""RNN, GRU and LSTM with the usual activations. ONNX orders the gates otherwise than PyTorch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from cysinga import tensor
from cysinga._ops import recurrence
from cysinga.onnx._operators.table import Setting, Weight, operator
from cysinga.tensor import Tensor

Direction = Literal["forward", "reverse", "bidirectional"]
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _only(*allowed: list[str]) -> dict[str, Any]:
    """An operator's options, to refuse other activations. They are listed for each direction."""

    def refuses(attributes: Mapping[str, Any]) -> list[str]:
        given = [name.capitalize() for name in attributes.get("activations", allowed[0])]
        return [] if any(given in (each, each * 2) for each in allowed) else ["activations"]

    return {"ignoring": ("activations",), "refuses": refuses}


def _run(
    cell: Callable[..., tuple[Tensor, ...]],
    order: tuple[int, ...],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    states: list[Tensor | None],
    direction: Direction,
    layout: int,
    hidden_size: int | None,
) -> list[Tensor]:
    """`order` has the place of each of PyTorch's gates among ONNX's."""
    reversals, (w, r, b) = _REVERSALS[direction], weights
    if layout:
        x, states = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in states]
    if any(each is not None and len(each) != len(reversals) for each in (*weights, *states)):
        raise ValueError(f"the weights and states do not all suit the direction {direction}")
    if hidden_size not in (None, r.shape[-1]):
        raise ValueError(f"hidden_size {hidden_size} does not match weights of shape {r.shape}")

    def reordered(gates: Tensor) -> Tensor:
        parts = gates.split(len(order))
        return tensor.concatenate(parts[place] for place in order)

    results = [
        cell(
            x,
            *map(reordered, (w[d], r[d])),
            *((None, None) if b is None else map(reordered, b[d].split(2))),
            *(state if state is None else state[d] for state in states),
            lengths=lengths,
            reverse=reverse,
        )
        for d, reverse in enumerate(reversals)
    ]
    ys, *finals = zip(*results, strict=True)
    # PyTorch's exporter goes on to merge the directions with the features, which this makes free.
    y = ys[0][:, :, None] if len(ys) == 1 else tensor.stack(ys, 2)
    y = y.transpose((1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return [y, *(tensor.stack(final, layout) for final in finals)]


@operator("RNN", outputs=2, **_only(["Tanh"], ["Relu"]))
def rnn(
    x: Tensor,
    w: Weight,
    r: Weight,
    b: Weight | None = None,
    lengths: Tensor | None = None,
    h: Setting | None = None,
    *,
    activations: list[str],
    direction: Direction,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    nonlinearity: Any = activations[0].lower()
    cell = partial(recurrence.rnn, nonlinearity=nonlinearity)
    return _run(cell, (0,), x, (w, r, b), lengths, [h], direction, layout, hidden_size)


@operator("GRU", outputs=2, **_only(["Sigmoid", "Tanh"]))
def gru(
    x: Tensor,
    w: Weight,
    r: Weight,
    b: Weight | None = None,
    lengths: Tensor | None = None,
    h: Setting | None = None,
    *,
    direction: Direction,
    linear_before_reset: int,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    cell = partial(recurrence.gru, linear_before_reset=bool(linear_before_reset))
    return _run(cell, (1, 0, 2), x, (w, r, b), lengths, [h], direction, layout, hidden_size)


@operator("LSTM", outputs=3, **_only(["Sigmoid", "Tanh", "Tanh"]))
def lstm(
    x: Tensor,
    w: Weight,
    r: Weight,
    b: Weight | None = None,
    lengths: Tensor | None = None,
    h: Setting | None = None,
    c: Setting | None = None,
    *,
    direction: Direction,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Tensor]:
    settings = direction, layout, hidden_size
    return _run(recurrence.lstm, (0, 2, 3, 1), x, (w, r, b), lengths, [h, c], *settings)
