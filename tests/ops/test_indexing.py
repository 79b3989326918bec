"""Indexing and assignment against NumPy, with generated keys."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from operands import Draw, as_tensors
from reference import assert_matches

from cysinga import autograd, tensor

seeds = st.integers(0, 2**32)


def any_key(d, shape):
    """Integers, slices, None, ..., index arrays and masks. Some keys are invalid."""
    entries, axis, picked = [], 0, d.shape((0, 2))
    while axis < len(shape) and d.int(0, 7):
        length, kind = shape[axis], d.pick(*"iisssaaaammnb")
        if kind == "i":
            entries.append(d.int(-length, length - d.pick(0, 1, 1, 1, 1, 1, 1, 1) * bool(length)))
        elif kind == "s":
            ends = (d.pick(None, d.int(-length - 2, length + 2)) for _ in range(2))
            entries.append(slice(*ends, d.pick(None, 1, -1, 2, -3)))
        elif kind == "a" and length:
            indices = d.indices(d.part_of(picked), length)
            entries.append(indices.tolist() if indices.size and d.flag() else indices)
        elif kind == "m":
            entries.append(d.array(shape[axis : axis + d.int(1, 2)], "b"))
            axis += entries[-1].ndim - 1
        else:
            entries.append(d.pick(None, None, None, True, False) if kind == "b" else None)
            axis -= 1
        axis += 1
    if d.int(0, 2) == 0:
        start = d.int(0, len(entries))
        entries[start : start + d.int(0, 1)] = [...]
    return entries[0] if len(entries) == 1 and d.flag() else tuple(entries)


def drawn(seed, mode="small", **options):
    d = Draw(seed, mode)
    array = d.array(**options)
    key = any_key(d, array.shape)
    return d, array, key, as_tensors(key) if d.flag() else key


def numpy_refuses(array, key):
    try:
        array[key]
    except IndexError:
        return True
    return False


@pytest.mark.filterwarnings("error")
def test_reading():
    for seed in range(4000):
        _, array, key, our_key = drawn(seed)
        if numpy_refuses(array, key):
            with pytest.raises(IndexError, match="index"):
                as_tensors(array)[our_key]
        elif array[key].size or not any(
            isinstance(k, list | np.ndarray) for k in np.index_exp[key]
        ):
            assert_matches(as_tensors(array)[our_key], array[key])


def test_writing():
    for seed in range(3000):
        d, array, key, our_key = drawn(seed, writable=True)
        if numpy_refuses(array, key) or not array[key].size:
            continue
        x = as_tensors(array)
        values = np.array(d.array(d.part_of(array[key].shape), array.dtype), order="C")
        x[our_key] = d.pick(values, as_tensors(values))
        # NumPy does not promise which of several writes to one place wins. Here the last does.
        places = np.arange(array.size).reshape(array.shape)[key]
        expected = array.flatten()
        for place, value in zip(
            places.flat, np.broadcast_to(values, places.shape).flat, strict=True
        ):
            expected[place] = value
        assert_matches(x, expected.reshape(array.shape))


def test_gradients_of_reading_and_writing():
    def write(x, values, key):
        y = x * 1
        y[key] = values
        return y

    for seed in range(400):
        d, array, key, our_key = drawn(seed, "smooth", kinds="f")
        if numpy_refuses(array, key) or not array[key].size:
            continue
        x, values = as_tensors([array, d.array(d.part_of(array[key].shape), "f")])
        x.requires_grad = values.requires_grad = True
        autograd.gradcheck(lambda x, key: x[key], (x, our_key))
        autograd.gradcheck(write, (x, values, our_key))


@settings(max_examples=200)
@given(st.data(), hnp.array_shapes(min_dims=0, min_side=0, max_dims=5))
def test_a_plain_key_gives_a_view(data, shape):
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    x = tensor.from_numpy(array)
    view = x[key]
    assert_matches(view, array[key])
    view += 100
    array[key] += 100
    assert_matches(x, array)


@given(st.data(), st.integers(0, 3000), st.sampled_from([1, -1, 2, 3]))
def test_a_write_reads_its_source_first(data, length, step):
    count = data.draw(st.integers(0, length // abs(step)))
    starts = data.draw(st.tuples(*[st.integers(0, length - count * abs(step))] * 2))
    array = np.arange(length)
    x = tensor.from_numpy(array)
    for each, read in ((array, np.copy), (x, lambda view: view)):
        each[starts[0] :][:count] = read(each[starts[1] :][: count * abs(step)][::step])
        each[starts[1] :][:count] += read(each[starts[0] :][: count * abs(step)][::step])
    assert_matches(x, array)


def test_writing_through_indices_reads_the_source_and_the_indices_first():
    x = tensor.from_numpy(np.array([2, 0, 1]))
    x[x] = x
    assert x.tolist() == [0, 1, 2]
    x[[1, 2, 0]] = x
    assert x.tolist() == [2, 0, 1]


def test_a_bad_index_writes_nothing():
    x = tensor.zeros((3, 3))
    with pytest.raises(IndexError, match="3 is out of bounds for axis 1"):
        x[[0, 1], [0, 3]] = 1
    assert not x.any()


def test_uint8_indices_are_positions_and_not_a_mask():
    assert tensor.arange(3)[tensor.from_numpy(np.uint8([1, 0, 1]))].tolist() == [1, 0, 1]


def test_a_key_that_changes_later_does_not_change_the_gradient():
    x, start, rows = tensor.ones(4, requires_grad=True), tensor.full((), 1), np.array([0])
    y = x[start:3].sum() + x[rows].sum()
    start += 1
    rows += 3
    y.backward()
    assert x.grad.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "key",
    [3, -4, 2**70, -(2**70), [3], [2**70], np.uint64([2**64 - 1]), (0, 0, 0), (..., ...), 1.0, "a",
     [0.5], tensor.zeros(1), [True, False], ([0, 1], [0, 1, 1]), {0}, [None], [slice(1)]],
    ids=repr,
)  # fmt: skip
def test_bad_keys(key):
    x = tensor.zeros((3, 2))
    with pytest.raises(IndexError, match="index"):
        x[key]
    with pytest.raises(IndexError, match="index"):
        x[key] = 1


def test_slices_may_reach_beyond_any_integer():
    x = tensor.arange(5)
    assert x[-(2**70) : 2**70].tolist() == x.tolist()
    assert x[:: -(2**70)].tolist() == [4]
    with pytest.raises(ValueError, match="zero"):
        x[::0]
    with pytest.raises(TypeError):
        x[0.5:]
