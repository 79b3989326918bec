"""The recurrences against their formulas, written out a step at a time."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_reference import relative_error

import cysinga as cs
from cysinga import autograd, functional, tensor
from cysinga._ops import recurrence

CELLS = {
    "tanh": (recurrence.rnn, 1),
    "relu": (partial(recurrence.rnn, nonlinearity="relu"), 1),
    "gru": (recurrence.gru, 3),
    "reset first": (partial(recurrence.gru, linear_before_reset=False), 3),
    "lstm": (recurrence.lstm, 4),
}


def one_step(cell, x, w_ih, w_hh, b_ih, b_hh, h, c=None):
    by_input, by_state = x @ w_ih.T + b_ih, h @ w_hh.T + b_hh
    if cell in ("tanh", "relu"):
        return [getattr(functional, cell)(by_input + by_state)]
    if cell == "lstm":
        i, f, g, o = (by_input + by_state).split(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    r, z, _ = (by_input + by_state).sigmoid().split(3, 1)
    if cell == "gru":
        recurrent = r * by_state.split(3, 1)[2]
    else:
        recurrent = ((r * h) @ w_hh.T + b_hh).split(3, 1)[2]
    return [(1 - z) * (by_input.split(3, 1)[2] + recurrent).tanh() + z * h]


def stepwise(cell, x, *operands, lengths, reverse):
    weights, states, outputs = operands[:4], operands[4:], {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        active = (t < lengths)[:, None]
        new = one_step(cell, x[t], *weights, *states)
        states = [tensor.where(active, a, b) for a, b in zip(new, states, strict=True)]
        outputs[t] = tensor.where(active, states[0], 0)
    return tensor.stack([outputs[t] for t in range(len(x))]), *states


def operands_of(cell, steps, batch, features, hidden):
    width, random = CELLS[cell][1] * hidden, np.random.default_rng(0)
    weights = [(width, features), (width, hidden), (width,), (width,)]
    return [
        random.standard_normal((steps, batch, features)),
        *(random.standard_normal(shape) / np.sqrt(hidden + features) for shape in weights),
        *random.standard_normal((1 + (cell == "lstm"), batch, hidden)),
    ]


def values_and_gradients(function, arrays, dtype):
    inputs = [tensor.from_numpy(a.astype(dtype), requires_grad=True) for a in arrays]
    outputs, random = function(*inputs), np.random.default_rng(1)
    sum((y * random.standard_normal(y.shape).astype(dtype)).sum() for y in outputs).backward()
    return [tensor.to_numpy(t) for t in (*outputs, *(x.grad for x in inputs))]


@settings(max_examples=30)
@given(
    st.sampled_from(list(CELLS)),
    st.tuples(
        st.integers(1, 5),
        st.sampled_from([1, 2, 7, 13, 53]),
        st.integers(1, 9),
        st.sampled_from([1, 5, 16, 70, 131, 260]),
    ),
    st.booleans(),
    st.booleans(),
    st.sampled_from([("float32", 2e-5), ("float64", 1e-12)]),
    st.integers(1, 3),
)
def test_values_and_gradients(variant, cell, sizes, reverse, padded, precision, threads):
    cs.set_num_threads(threads)
    arrays, (steps, batch, *_) = operands_of(cell, *sizes), sizes
    lengths = np.arange(steps, steps + batch) % (steps + 1) if padded else np.full(batch, steps)
    ours = partial(CELLS[cell][0], lengths=lengths if padded else None, reverse=reverse)
    plain = partial(stepwise, cell, lengths=lengths, reverse=reverse)
    found = values_and_gradients(ours, arrays, precision[0])
    for a, b in zip(found, values_and_gradients(plain, arrays, "float64"), strict=True):
        assert a.dtype == precision[0]
        assert relative_error(a, b) < precision[1]


@pytest.mark.parametrize("cell", CELLS)
def test_gradients_by_finite_differences(cell):
    inputs = [tensor.from_numpy(a, requires_grad=True) for a in operands_of(cell, 3, 2, 2, 3)]
    assert autograd.gradcheck(partial(CELLS[cell][0], lengths=[2, 3], reverse=True), inputs)


@pytest.mark.parametrize("batch", [3, 30])
def test_threads_change_no_bit(batch):
    arrays, results = operands_of("lstm", 4, batch, 5, 150), []
    for threads in (1, 2, 5):
        cs.set_num_threads(threads)
        results.append(values_and_gradients(recurrence.lstm, arrays, "float32"))
    for other in results[1:]:
        assert all(map(np.array_equal, results[0], other))


@pytest.mark.parametrize("cell", CELLS)
def test_what_the_padding_holds_does_not_matter(cell):
    arrays, function = operands_of(cell, 4, 2, 3, 5), partial(CELLS[cell][0], lengths=[4, 2])
    expected = values_and_gradients(function, arrays, "float32")
    arrays[0][2:, 1] = np.nan
    assert all(map(np.array_equal, values_and_gradients(function, arrays, "float32"), expected))


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([4, 5], ValueError, "from 0 to the 4 steps of the input, not 5"),
        ([-1, 2], ValueError, "not -1"),
        ([4], ValueError, "do not match a batch of 2"),
        ([4.0, 2.0], TypeError, "must be integers"),
    ],
)
def test_bad_lengths_are_named(lengths, error, message):
    with pytest.raises(error, match=f"lstm: .*{message}"):
        recurrence.lstm(*map(tensor.from_numpy, operands_of("lstm", 4, 2, 3, 5)), lengths=lengths)
