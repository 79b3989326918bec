"""One direction of one recurrent layer, with PyTorch's weight layouts and order of gates.

`rnn`, `gru` and `lstm` take `x` of shape (steps, batch, features), `weight_ih` (gates * hidden,
features), `weight_hh` (gates * hidden, hidden), biases (gates * hidden,) and states (batch,
hidden). A bias or state that is None is zero. Each returns the output, (steps, batch, hidden), and
then the final states. With `reverse` they run from the last step to the first. `lengths` holds an
integer for each sample: its steps from there on are padding, where the state stays as it is and
the output is 0.

The products with the input, and the gradients of the weights, are each one product over all steps.
Two kernels do the rest, on contiguous operands, with the ints (cell, reverse):

    recurrence: y, gates, states, cells <- weight_hh, lengths, bias_hh
    recurrence_gradient: dprojected, drecurrent, dh, dc <- dy, gates, states, cells, weight_hh,
        lengths

`gates` comes in as ``x @ weight_ih.T + bias_ih``, and leaves activated. `states` and `cells` are
(steps + 1, batch, hidden): step t reads slot ``t + reverse`` and writes slot ``t + 1 - reverse``,
and the caller fills the slot that is read first. A GRU keeps in `cells` the term that its reset
gate multiplies, and an RNN has none. `dprojected` is the gradient of what came in as `gates`, and
`drecurrent` that of ``h @ weight_hh.T + bias_hh``, or None where they are equal: in all but a GRU.
`dh` and `dc` come in as the gradients of the final states, and leave as those of the initial ones.
`lengths` is int64 or None, and one outside 0 to steps is a fault.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from cysinga._core import Tensor, copy_of, empty, launch
from cysinga._engine.op import ALL, Op
from cysinga._ops import table
from cysinga._ops.arguments import Operand, int64, require_floats
from cysinga._ops.checks import checked_ids
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up, zeros
from cysinga._ops.exchange import as_tensor
from cysinga._ops.joining import split, stack
from cysinga._ops.pointwise import where
from cysinga._ops.products import linear, product
from cysinga._ops.reductions import sum
from cysinga._ops.views import flatten, reshape


class Cell(NamedTuple):
    name: str
    code: int  # as the kernels know it
    gates: int


RNNS = {"tanh": Cell("rnn", 0, 1), "relu": Cell("rnn", 1, 1)}
GRU, LSTM = Cell("gru", 2, 3), Cell("lstm", 3, 4)
# The GRU of Cho and others (2014). Only imported models have it, so it has no kernel.
RESET_FIRST = Cell("gru", -1, 3)


def _bad_length(cell: Cell, steps: int) -> Callable[[int], Exception]:
    return lambda length: ValueError(
        f"{cell.name}: lengths must be from 0 to the {steps} steps of the input, not {length}"
    )


def _without_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Whatever the padding holds, even NaN, must not reach the gradient of the weights."""
    if lengths is None:
        return x
    return where((count_up(len(x), x.device)[:, None] < lengths)[..., None], x, 0)


def _forward(
    context: Any,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    cell: Cell,
    reverse: bool,
) -> tuple[Tensor, ...]:
    (steps, batch, _), (width, hidden) = x.shape, weight_hh.shape
    x, weight_hh = flatten(contiguous(_without_padding(x, lengths)), 0, 1), contiguous(weight_hh)
    gates = reshape(product(x, weight_ih.T, bias_ih), steps, batch, width)
    y = empty((steps, batch, hidden), x.dtype, x.device)
    states = empty((steps + 1, batch, hidden), x.dtype, x.device)
    cells = empty(states.shape, x.dtype, x.device) if cell.gates > 1 else None
    carried = [(states, h0), (cells, c0)] if cell is LSTM else [(states, h0)]
    first, last = (steps, 0) if reverse else (0, steps)
    for slots, initial in carried:
        launch("copy", (slots[first],), (0 if initial is None else initial,))  # type: ignore[index]
    bias = zeros(width, x.dtype, device=x.device) if bias_hh is None else contiguous(bias_hh)
    launch(
        "recurrence",
        (y, gates, states, cells),
        (weight_hh, lengths, bias),
        (cell.code, reverse),
        (),
        None if lengths is None else _bad_length(cell, steps),
    )
    context.save_for_backward(x, weight_ih, gates, states, cells, weight_hh, lengths)
    context.cell, context.reverse = cell, reverse
    return y, *(copy_of(slots[last]) for slots, _ in carried)  # type: ignore[index]


def _backward(context: Any, dy: Tensor, *dstates: Tensor) -> tuple[Tensor | None, ...]:
    x, weight_ih, *saved = context.saved_tensors
    gates, states, *_ = saved
    wants_x, wants_ih, wants_hh, wants_bias_ih, wants_bias_hh, *_ = context.needs_input_grad
    dprojected = empty(gates.shape, x.dtype, x.device)
    drecurrent = empty(gates.shape, x.dtype, x.device) if context.cell is GRU else None
    dh, dc, *_ = *(copy_of(contiguous(gradient)) for gradient in dstates), None
    launch(
        "recurrence_gradient",
        (dprojected, drecurrent, dh, dc),
        (contiguous(dy), *saved),
        (context.cell.code, context.reverse),
    )
    by_input = flatten(dprojected, 0, 1)
    by_state = by_input if drecurrent is None else flatten(drecurrent, 0, 1)
    before = flatten(states[1:] if context.reverse else states[:-1], 0, 1)
    dbias_ih = dbias_hh = None
    if wants_bias_ih or wants_bias_hh:
        dbias_ih = sum(by_input, 0)
        dbias_hh = dbias_ih if drecurrent is None else sum(by_state, 0)
    return (
        reshape(product(by_input, weight_ih), *dy.shape[:2], x.shape[1]) if wants_x else None,
        product(by_input.T, x) if wants_ih else None,
        product(by_state.T, before) if wants_hh else None,
        *(dbias_ih, dbias_hh, dh, dc),
    )


def cell_step(
    cell: Cell,
    inputs: Tensor,
    recurrent: Tensor,
    states: list[Tensor],
    new_weight: Tensor | None = None,
) -> list[Tensor]:
    """The next states, from the products with the input and with h. `RESET_FIRST` has a weight."""
    h, hidden = states[0], states[0].shape[-1]
    if cell is LSTM:
        admit, forget, new, emit = split(inputs + recurrent, 4, -1)
        c = table.sigmoid(forget) * states[1] + table.sigmoid(admit) * table.tanh(new)
        return [table.sigmoid(emit) * table.tanh(c), c]
    if cell.name != "gru":
        return [(table.relu if cell is RNNS["relu"] else table.tanh)(inputs + recurrent)]
    gates, new = split(inputs, [2 * hidden], -1)
    reset, update = split(table.sigmoid(gates + recurrent[..., : 2 * hidden]), 2, -1)
    if new_weight is None:
        new = table.tanh(new + reset * recurrent[..., 2 * hidden :])
    else:
        new = table.tanh(new + linear(reset * h, new_weight))
    return [new + update * (h - new)]


def _composite(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    lengths: Tensor | None,
    cell: Cell,
    reverse: bool,
) -> tuple[Tensor, ...]:
    (steps, batch, _), hidden = x.shape, weight_hh.shape[1]
    states = [
        zeros((batch, hidden), x.dtype, device=x.device) if initial is None else initial
        for initial in ((h0, c0) if cell is LSTM else (h0,))
    ]
    if lengths is not None:
        lengths = checked_ids(lengths, steps + 1, _bad_length(cell, steps))
    projected = linear(_without_padding(x, lengths), weight_ih, bias_ih)
    new_weight = None
    if cell is RESET_FIRST:
        projected = projected if bias_hh is None else projected + bias_hh
        (weight_hh, new_weight), bias_hh = split(weight_hh, [2 * hidden]), None
    outputs = []
    for step, inputs in list(enumerate(projected))[:: -1 if reverse else 1]:
        recurrent = linear(states[0], weight_hh, bias_hh)
        updated = cell_step(cell, inputs, recurrent, states, new_weight)
        if lengths is None:
            outputs.append(updated[0])
            states = updated
        else:
            runs = step < lengths[:, None]
            outputs.append(where(runs, updated[0], 0))
            states = [where(runs, *pair) for pair in zip(updated, states, strict=True)]
    return stack(outputs[:: -1 if reverse else 1]), *states


def _supports(*arguments: object) -> bool:
    return arguments[-2] is not RESET_FIRST


RECURRENCE = Op(
    "recurrence", _forward, _backward, composite=_composite, upcast=ALL, supports=_supports
)


def _checked_lengths(name: str, lengths: Operand, x: Tensor) -> Tensor:
    found = as_tensor(name, lengths, x.device)
    if not found._is_integer:
        raise TypeError(f"{name}: lengths must be integers, not {found.dtype}")
    if found.shape != x.shape[1:2]:
        raise ValueError(
            f"{name}: lengths of shape {found.shape} do not match a batch of {x.shape[1]}"
        )
    return contiguous(as_type(found, int64))


def _run(
    cell: Cell,
    x: Tensor,
    operands: tuple[Any, ...],
    lengths: Operand | None,
    reverse: bool,
) -> Any:
    name, roles = cell.name, ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "h0", "c0")
    given = dict(zip(roles, operands, strict=True))
    require_floats(name, x=x, **given)
    if x.ndim != 3 or not len(x):
        raise ValueError(f"{name}: x must be (steps, batch, features) with a step, not {x.shape}")
    weight_hh = given["weight_hh"]
    if weight_hh is None or weight_hh.ndim != 2 or not weight_hh.size:
        raise ValueError(f"{name}: weight_hh must be a matrix that is not empty")
    (_, batch, features), hidden = x.shape, weight_hh.shape[1]
    width, state = cell.gates * hidden, (batch, hidden)
    shapes = (width, features), (width, hidden), (width,), (width,), state, state
    for role, operand, shape in zip(roles, operands, shapes, strict=True):
        if operand is not None and operand.shape != shape:
            raise ValueError(f"{name}: {role} has shape {operand.shape}, not {shape}")
    checked = None if lengths is None else _checked_lengths(name, lengths, x)
    return RECURRENCE(x, *operands, checked, cell, bool(reverse))  # type: ignore[call-arg]


def rnn(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    lengths: Operand | None = None,
    reverse: bool = False,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
) -> tuple[Tensor, Tensor]:
    """``h = nonlinearity(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)``"""
    if nonlinearity not in RNNS:
        raise ValueError(f"rnn: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    operands = weight_ih, weight_hh, bias_ih, bias_hh, h0, None
    y, h = _run(RNNS[nonlinearity], x, operands, lengths, reverse)
    return y, h


def gru(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    lengths: Operand | None = None,
    reverse: bool = False,
    linear_before_reset: bool = True,
) -> tuple[Tensor, Tensor]:
    """The gates are reset, update and new. `linear_before_reset` is ONNX's; PyTorch's is True."""
    operands = weight_ih, weight_hh, bias_ih, bias_hh, h0, None
    y, h = _run(GRU if linear_before_reset else RESET_FIRST, x, operands, lengths, reverse)
    return y, h


def lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    lengths: Operand | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gates are input, forget, cell and output."""
    y, h, c = _run(LSTM, x, (weight_ih, weight_hh, bias_ih, bias_hh, h0, c0), lengths, reverse)
    return y, h, c
