"""bfloat16, against ml_dtypes and PyTorch."""

import pickle

import numpy as np
import pytest
from network_calls import CALLS
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import layer, loss, opt, tensor
from cysinga.tensor import bfloat16


def test_every_value_widens_exactly_and_every_neighbourhood_rounds_to_even(variant):
    every = np.arange(2**16, dtype=np.uint16).view(bfloat16)
    with np.errstate(all="ignore"):
        assert_array_equal(tensor.from_numpy(every).as_type("float32"), every.astype("float32"))
        around = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
        singles = ((np.arange(2**16, dtype=np.uint32) << 16)[:, None] + around).view(np.float32)
        rounded = tensor.from_numpy(singles).as_type(bfloat16).as_type("float32")
        assert_array_equal(rounded, singles.astype(bfloat16).astype("float32"))


def test_a_double_is_rounded_once():
    just_past_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert tensor.from_numpy([just_past_a_tie]).as_type(bfloat16).item() == 1 + 2.0**-7


def test_numpy_shares_its_memory_unless_that_is_read_only():
    x = tensor.arange(6, dtype=bfloat16).reshape(2, 3)
    shared = np.asarray(x.T[::-1])
    assert (shared.dtype, shared.tolist()) == (bfloat16, [[2, 5], [1, 4], [0, 3]])
    shared[0] = 9
    assert x.tolist() == [[0, 1, 9], [3, 4, 9]]
    assert not np.asarray(tensor.ones(2, bfloat16, requires_grad=True)).flags.writeable
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(x)
    assert repr(pickle.loads(pickle.dumps(x[0]))) == "Tensor([0, 1, 9], dtype=bfloat16)"
    assert (x * shared[0, 0]).dtype == bfloat16


def test_pytorch_shares_its_memory():
    torch = pytest.importorskip("torch")
    theirs = torch.tensor([1.5, -3e38], dtype=torch.bfloat16)
    ours = tensor.from_dlpack(theirs)
    ours[0] = 7
    assert (ours.dtype, theirs.tolist()) == (bfloat16, ours.tolist())
    assert torch.from_dlpack(ours).dtype == torch.bfloat16


def test_functions_that_ask_for_its_limits():
    x = tensor.from_numpy([np.inf, 0.5]).as_type(bfloat16)
    assert tensor.nan_to_num(x).tolist() == [(2 - 2.0**-7) * 2.0**127, 0.5]
    drawn = tensor.rand(5000, bfloat16)
    assert 0 <= drawn.min().item() <= drawn.max().item() < 1


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_network_functions_are_those_of_float32_rounded(call):
    expected = call.results("float32")
    cs.seed(0)
    for ours, theirs in zip(call.results("bfloat16"), expected, strict=True):
        assert_allclose(ours.astype("float32"), theirs, 0, 2**-6 * abs(theirs).max(initial=1))


def test_a_model_trains_and_is_saved_as_it_is(tmp_path, rng):
    net = cs.FeedForwardNet([layer.Linear(1, dtype=bfloat16)]).compile(opt.SGD(lr=0.1), loss.MSE())
    x = rng.standard_normal((64, 3)).astype(bfloat16)
    assert net.fit(x, x[:, :1], epochs=20, verbose=False)[-1]["loss"] < 1e-3
    net.save(tmp_path / "net.safetensors")
    loaded = cs.load(tmp_path / "net.safetensors")
    assert loaded[0].weight.dtype == bfloat16
    assert loaded.predict(x).tobytes() == net.predict(x).tobytes()
