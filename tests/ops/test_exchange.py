"""Getting values in and out."""

import copy
import gc
import hashlib
import io
import pickle

import numpy as np
import pytest
from operands import DTYPES, Draw, as_tensors
from reference import assert_matches

from cysinga import device, tensor

ARRAYS = [Draw(seed).array() for seed in range(150)]
needs_dlpack_1 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="NumPy cannot say what is writable"
)


class Tagged(tensor.Tensor):
    pass


def test_from_numpy_and_to_numpy_copy_any_strides_and_byte_order():
    for array in ARRAYS:
        swapped = array.astype(array.dtype.newbyteorder())
        packed = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
        packed["value"] = array
        for source in (array, swapped, packed["value"]):
            x = tensor.from_numpy(source)
            assert_matches(x, array)
            assert x.is_contiguous()
            assert not np.shares_memory(np.asarray(x), source)
        assert not np.shares_memory(tensor.to_numpy(x), np.asarray(x))


@pytest.mark.parametrize("dtype", ["int16", "uint32", "complex64", "object", "U1", "M8[s]"])
def test_from_numpy_refuses_other_dtypes(dtype):
    with pytest.raises(TypeError, match="from_numpy"):
        tensor.from_numpy(np.zeros(2, dtype))


def test_from_numpy_refuses_to_drop_a_mask():
    with pytest.raises(TypeError, match="mask"):
        tensor.from_numpy(np.ma.array([1, 2], mask=[0, 1]))


def test_any_byte_but_zero_is_true():
    odd = np.tile(np.uint8([0, 2, 255, 1]), 50).view(bool)
    for x in (tensor.from_numpy(odd), tensor.from_dlpack(odd)):
        assert (x.sum().item(), x.argmax().item(), x[1:].argmin().item()) == (150, 1, 3)
        assert (x.as_type(tensor.int32).max().item(), x.max().as_type("uint8").item()) == (1, 1)
        assert (x == x[3]).sum().item() == len(x[x]) == (x & True).sum().item() == 150


def test_the_buffer_protocol_shares():
    """By way of __buffer__ and __release_buffer__, as Python names those slots from 3.12."""
    for array in ARRAYS:
        x = as_tensors(array)
        view = memoryview(x)
        assert (view.shape, view.tobytes()) == (array.shape, array.tobytes())
        assert_matches(x, np.asarray(x))
    x = tensor.zeros(4, tensor.uint8)
    io.BytesIO(b"abcd").readinto(x)
    np.asarray(x)[0] += 1
    assert hashlib.sha256(x).digest() == hashlib.sha256(b"bbcd").digest()
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(x[::2])


def test_an_exported_buffer_outlives_the_tensor_and_its_memory():
    x = tensor.full(1000, 7)
    array = np.asarray(x)
    x.reset_like(tensor.zeros(1))
    del x
    tensor.zeros(1000, tensor.int64)
    assert (array == 7).all()


def test_numpy_cannot_write_where_that_would_be_wrong():
    for x in (tensor.ones(2, requires_grad=True), tensor.ones(1).broadcast_to(2)):
        assert not np.asarray(x).flags.writeable


def test_array_protocols():
    x = tensor.arange(4)
    assert x.__array__(np.float32).dtype == np.float32
    assert np.shares_memory(x.__array__(), x.__array__(copy=False))
    assert not np.shares_memory(x.__array__(), x.__array__(copy=True))
    with pytest.raises(ValueError, match="without a copy"):
        x.__array__(np.float32, copy=False)
    # NumPy's functions give arrays, through __array_function__; operators give tensors.
    assert (np.sum(x), np.mean(x), np.concatenate([x, x]).shape) == (6, 1.5, (8,))
    assert type(np.exp(x)) is np.ndarray
    for result in (np.ones(4) + x, np.float32(2) * x, np.ones(4) @ x, np.ones(4) < x):
        assert type(result) is tensor.Tensor
    np.testing.assert_array_equal(x, [0, 1, 2, 3])


@needs_dlpack_1
def test_dlpack_shares_with_numpy_both_ways():
    for array in ARRAYS:
        x = tensor.from_dlpack(array)
        assert_matches(x, array)
        back = np.from_dlpack(x)
        np.testing.assert_array_equal(back, array)
        assert back.dtype == array.dtype
        assert np.shares_memory(back, array) or not array.size
    assert x.__dlpack_device__() == (1, 0)
    x = tensor.ones(3)
    assert not np.shares_memory(np.from_dlpack(x, copy=True), np.asarray(x))


@needs_dlpack_1
def test_dlpack_keeps_read_only_memory_so():
    array = np.ones(3)
    array.flags.writeable = False
    x = tensor.from_dlpack(array)
    for write in (x.set_value, x.__iadd__, lambda value: x.__setitem__([0], value), x[1:].gaussian):
        with pytest.raises(ValueError, match="read-only"):
            write(2)
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__()
    assert not np.from_dlpack(x).flags.writeable


def test_shared_memory_is_seen_to_overlap():
    array = np.arange(5000.0)
    whole, shifted = tensor.from_dlpack(array[1:]), tensor.from_dlpack(array[:-1])
    whole += shifted
    np.testing.assert_array_equal(array[1:], np.arange(1, 9999, 2))


def test_dlpack_gives_memory_back():
    stats = device.get_default_device().memory_stats
    gc.collect()
    start, x = stats()["in_use"], tensor.ones(1000)
    held = [x.__dlpack__(), x.__dlpack__(max_version=(1, 0)), tensor.from_dlpack(np.from_dlpack(x))]
    del x
    assert held[2].sum().item() == 1000
    del held
    assert stats()["in_use"] == start


def test_from_dlpack_refuses():
    with pytest.raises(TypeError, match="from_dlpack"):
        tensor.from_dlpack([1])
    with pytest.raises(TypeError, match="from_dlpack"):
        tensor.from_dlpack(np.ones(2, np.int16))
    with pytest.raises(BufferError, match="aligned"):
        tensor.from_dlpack(np.zeros(9, np.uint8)[1:].view(np.float32))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dlpack_shares_with_pytorch_both_ways(dtype):
    torch = pytest.importorskip("torch")
    x = tensor.zeros((2, 3), dtype)
    theirs = torch.from_dlpack(x.T)
    theirs[2, 0] = 1
    tensor.from_dlpack(theirs[1:])[0, 1] = 1
    assert_matches(x, np.array([[0, 0, 1], [0, 1, 0]], dtype))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_pickle_and_copy(duplicate):
    """By way of __reduce__ and __setstate__."""
    for array in ARRAYS[:40]:
        assert_matches(duplicate(as_tensors(array)), array)
    x = Tagged(2, requires_grad=True)
    x.tag, x.grad = "bias", tensor.ones(2)
    twin = duplicate(x)
    assert (type(twin), twin.tag, twin.requires_grad) == (Tagged, "bias", True)
    assert twin.grad.tolist() == [1, 1]
    twin.set_value(5).grad.set_value(5)
    assert (x.tolist(), x.grad.tolist()) == ([0, 0], [1, 1])


def test_a_pickled_view_leaves_the_rest_behind():
    assert len(pickle.dumps(tensor.zeros(100_000)[:2])) < 1000


def test_text():
    x = tensor.arange(4).reshape(2, 2)
    assert x.__repr__() == str(x) == "Tensor([[0, 1],\n        [2, 3]], dtype=int64)"
    assert repr(tensor.ones((), requires_grad=True)) == (
        "Tensor(1., dtype=float32, requires_grad=True)"
    )
    assert repr(tensor.zeros((0, 2))) == "Tensor([], shape=(0, 2), dtype=float32)"
    assert len(repr(tensor.zeros(1).broadcast_to((10**6, 10**6)))) < 500
    assert tensor.full((), 0.125).__format__(".2f") == "0.12"
    assert f"{tensor.full((), 0.5)}" == "0.5"


def test_python_numbers():
    x = tensor.full((1, 1), 2.5)
    assert (x.item(), x.__float__(), x.__int__(), x.__bool__()) == (2.5, 2.5, 2, True)
    assert tensor.full((), 2**53 + 1).__index__() == 2**53 + 1
    kinds = [type(tensor.ones((), dtype).item()) for dtype in DTYPES]
    assert kinds == [bool, *[int] * 4, *[float] * 3]
    for convert in (bool, int, float, tensor.Tensor.item):
        for size in (0, 2):
            with pytest.raises(ValueError, match="shape"):
                convert(tensor.ones(size))
    with pytest.raises(TypeError, match="not an integer"):
        range(tensor.ones(()))


def test_a_tensor_is_a_container():
    x = tensor.arange(6).reshape(3, 2)
    assert x.__len__() == 3
    assert [row.tolist() for row in reversed(x)] == x.tolist()[::-1]
    assert [x.__contains__(value) for value in (5, 6, None, "5")] == [True, False, False, False]
    assert x.__hash__() != hash(x.clone())
    for use in (len, iter):
        with pytest.raises(TypeError, match="0-d"):
            use(x[0, 0])


def test_an_array_on_the_left_gives_a_tensor_unless_it_is_changed_in_place():
    x = tensor.ones(3, requires_grad=True)
    array = same_array = np.float32([1, 2, 3])
    (array * x - np.float32(2) * x).sum().backward()
    assert x.grad.tolist() == [-1, 0, 1]
    assert (array > x).tolist() == [False, True, True]
    array += x
    assert array is same_array
    assert array.tolist() == [2, 3, 4]
    assert type(np.exp(x)) is np.ndarray


def test_the_constructor_does_not_take_values_for_a_shape():
    with pytest.raises(TypeError, match="use from_numpy"):
        tensor.Tensor(np.array([2, 3]))


def test_pytorch_is_refused_negative_strides():
    torch = pytest.importorskip("torch")
    flipped = tensor.arange(6).reshape(2, 3)[:, ::-1]
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(flipped)
    assert torch.from_dlpack(flipped.contiguous()).tolist() == np.from_dlpack(flipped).tolist()
