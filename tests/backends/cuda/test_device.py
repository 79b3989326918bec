"""Memory, transfers, faults, random numbers and threads on the GPU."""

import copy
import gc
import pickle
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from operands import DTYPES, Draw, as_tensors

import cysinga as cs
from cysinga import device, functional, tensor
from cysinga._backends.cuda import driver, strided_index
from cysinga._backends.cuda.bridge import DeviceLock
from cysinga._backends.cuda.device import CudaDevice


def test_a_gpu_has_one_device(gpu):
    assert device.create_cuda_gpu(0) is gpu
    assert pickle.loads(pickle.dumps(gpu)) is copy.deepcopy(gpu) is gpu
    assert repr(gpu) == "Device('cuda:0')"
    with pytest.raises(OSError, match="no GPU 99"):
        device.create_cuda_gpu(99)
    with pytest.raises(ValueError, match="index"):
        device.create_cuda_gpu(-1)


@pytest.mark.parametrize("seed", range(40))
def test_any_view_is_assigned_across_devices_with_its_conversion(gpu, seed):
    draw = Draw(seed)
    target = draw.array(writable=True)
    source = draw.array(draw.part_of(target.shape), tame="finite")
    expected = as_tensors(target)
    expected[...] = as_tensors(source)
    for here, there in ((gpu, None), (None, gpu)):
        result = as_tensors(target, here)
        result[...] = as_tensors(source, there)
        assert_array_equal(tensor.to_numpy(result), np.asarray(expected))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_transfer_goes_in_pieces_and_does_not_need_its_source(gpu, dtype, monkeypatch):
    monkeypatch.setattr(driver, "STAGE_BYTES", 1000)
    array = np.random.default_rng(0).integers(0, 200, 12_345).astype(dtype)
    expected, x = array.copy(), tensor.from_numpy(array, gpu)
    array[:] = 0
    assert_array_equal(tensor.to_numpy(x), expected)


def test_a_copy_between_gpus(gpu, emulated):
    if emulated is None:
        pytest.skip("needs two GPUs")
    x = tensor.arange(6.0, device=gpu).reshape(2, 3).T
    moved = x.clone(device.create_cuda_gpu(1))
    assert (moved.device.name, moved.tolist()) == ("cuda:1", x.tolist())


def test_a_gpu_that_is_not_in_use_gets_no_context(gpu, emulated, counts, monkeypatch):
    other, runtime = device.create_cuda_gpu(1), gpu._driver._runtime
    assert (tensor.ones(2, device=other).sum().item(), runtime.getDevice()) == (2, 0)
    monkeypatch.setattr(emulated, "contexts", set())
    assert tensor.ones(2, device=CudaDevice(1)).sum().item() == 2
    assert emulated.contexts == {1}
    runtime.setDevice(0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_moving_16_bits_keeps_those_of_a_nan(gpu, dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    x = tensor.from_numpy(bits.view(dtype), gpu)
    moves = [lambda x: x.T[1:], lambda x: x[3:9, 1::3], lambda x: x[[255, 127]], lambda x: x]
    for move in moves:
        assert_array_equal(tensor.to_numpy(move(x).clone()).view(np.uint16), move(bits))
    joined = tensor.concatenate([x, x[-2:]])
    assert_array_equal(tensor.to_numpy(joined).view(np.uint16), np.concatenate([bits, bits[-2:]]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_rounding_to_16_bits_is_the_cpus(gpu, dtype, source):
    around = np.uint32([0, 1, 0xFFF, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = ((np.arange(2**16, dtype=np.uint32) << 16)[::5, None] + around).view(np.float32)
    with np.errstate(all="ignore"):
        values = values.astype(source) * (1 + 2.0**-40)
    found, expected = (
        [tensor.to_numpy(part.as_type(dtype).as_type("float32")) for part in (x, x.T, x[:9])]
        for x in (tensor.from_numpy(values, place) for place in (gpu, None))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs)


def test_to_device_moves_the_gradient_and_clone_passes_it_back(gpu):
    x = tensor.from_numpy(np.float32([1, 2]), requires_grad=True)
    (x.clone(gpu) ** 2).sum().backward()
    assert x.grad.device is x.device is device.get_default_device()
    assert x.to_device(gpu) is x
    assert (x.grad.device, x.grad.tolist()) == (gpu, [2, 4])
    assert x.to_host().grad.device is device.get_default_device()


def test_copy_data_to_from_works_across_devices(gpu):
    there, back = tensor.zeros(5, device=gpu), tensor.zeros(4)
    tensor.copy_data_to_from(there, tensor.arange(1.0, 5.0), 3, dst_offset=2, src_offset=1)
    tensor.copy_data_to_from(back, there, 2, dst_offset=1, src_offset=3)
    assert (there.tolist(), back.tolist()) == ([0, 0, 2, 3, 4], [0, 3, 4, 0])


@pytest.mark.parametrize(
    "mix",
    [
        tensor.add,
        tensor.matmul,
        lambda a, b: tensor.concatenate([a, b]),
        lambda a, b: a[b.as_type(tensor.int64)],
        lambda a, b: functional.softmax_cross_entropy(a, b[0].as_type(tensor.int64)),
    ],
)
def test_mixing_devices_is_an_error_that_names_both(gpu, mix):
    with pytest.raises(ValueError, match=r"cuda:0.*cpu|cpu.*cuda:0"):
        mix(tensor.ones((2, 2), device=gpu), tensor.ones((2, 2)))


def test_the_host_is_never_handed_a_device_address(gpu):
    x = tensor.ones(3, device=gpu)
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(x)
    with pytest.raises(BufferError, match="to_numpy"):
        memoryview(x)
    assert repr(x) == "Tensor([1., 1., 1.], dtype=float32, device=cuda:0)"
    assert (copy.deepcopy(x).device, pickle.loads(pickle.dumps(x)).tolist()) == (gpu, [1, 1, 1])


def test_views_share_a_block_which_goes_with_the_last_of_them(gpu):
    gc.collect()
    before = gpu.memory_stats()["in_use"]
    x = tensor.zeros((10, 100), device=gpu)
    rows = tensor.slice_rows(x, 2, 4)
    assert (rows.block.ref_count, rows.block.offset, rows.block.device) == (2, 800, gpu)
    rows += 1
    assert x.sum().item() == 200
    del x
    assert gpu.memory_stats()["in_use"] == before + 4000
    del rows
    assert gpu.memory_stats()["in_use"] == before


def test_running_out_of_memory_is_a_memory_error(gpu):
    with pytest.raises(MemoryError, match=r"cuda:0: cannot allocate 4,398,046\.5 MB"):
        tensor.zeros(2**40, device=gpu)
    assert tensor.ones(3, device=gpu).sum().item() == 3


def test_a_bad_index_touches_nothing_and_is_raised_at_the_next_wait(gpu):
    x = tensor.zeros(4, device=gpu)
    x[tensor.from_numpy(np.array([1, 7]), gpu)] = 5
    x[tensor.from_numpy(np.array([-9]), gpu)]
    with pytest.raises(IndexError, match="7 is out of bounds for axis 0 of length 4"):
        x.tolist()
    assert x.tolist() == [0, 5, 0, 0]
    tensor.zeros((0, 3), device=gpu)[tensor.zeros(2, tensor.int64, device=gpu)]
    with pytest.raises(IndexError, match="length 0"):
        gpu.synchronize()


def test_repeated_indices_add_up_to_the_same_bits_as_on_the_cpu(gpu):
    random = np.random.default_rng(0)
    index, values = random.integers(0, 9, (700, 1)), random.standard_normal((700, 5), np.float32)

    def added(place):
        return tensor.scatter_add(tensor.zeros((9, 5), device=place), index, values, 0).tolist()

    assert added(gpu) == added(None)


def test_a_column_copy_and_a_concatenation_are_one_launch_each(gpu, counts):
    parts = [tensor.ones((50, width), device=gpu) for width in range(1, 9)]
    counts.clear()
    joined = tensor.concatenate_columns(parts)
    tensor.copy_columns(joined, 3, 20)
    tensor.sum_all(joined[:4])
    assert counts == {"launches": 3}


def test_many_parts_of_mixed_dtypes_are_joined(gpu):
    arrays = [np.full((2, n % 4, 3), n, ("uint8", "float32")[n % 2]) for n in range(30)]
    joined = tensor.concatenate([tensor.from_numpy(array, gpu) for array in arrays], 1)
    assert_array_equal(tensor.to_numpy(joined), np.concatenate(arrays, 1))


def test_long_float32_sums_do_not_stall(gpu):
    ones = tensor.broadcast_to(tensor.ones(3, device=gpu), (17_000_000, 3))
    assert ones[:, 0].mean().item() == 1


def test_indices_too_large_to_divide_quickly(gpu, monkeypatch):
    monkeypatch.setattr(strided_index, "MOST_NARROW", 1)
    array = np.arange(11 * 13 * 7, dtype=np.int32).reshape(11, 13, 7)
    x = tensor.from_numpy(array, gpu)
    assert_array_equal(tensor.to_numpy(x.T[::2] + 1), array.T[::2] + 1)


def test_the_quick_division_is_exact():
    numbers = [0, 1, 2, 12_345, 2**30, 2**31 - 2, 2**31 - 1]
    for value in [*range(1, 70), 641, 65_535, 65_537, 2**30 + 1, 2**31 - 1]:
        by = strided_index.divisor(value)
        assert by["multiplier"] < 2**32
        for n in [*numbers, value - 1, value, numbers[-1] // value * value - 1]:
            assert (n * by["multiplier"] >> 32) + n >> by["shift"] == n // value


@pytest.mark.parametrize("size", [1, 9, 256, 1001])
def test_a_seed_gives_the_same_numbers_as_on_the_cpu(gpu, size):
    def draws(place):
        cs.seed(2**63 + 5)
        exact = [tensor.rand(size, dtype, device=place) for dtype in DTYPES[-3:]]
        exact += [tensor.randint(-3, 2**40, size, device=place)]
        exact += [tensor.randint(-(2**63), 2**63, size, device=place)]
        exact += [tensor.permutation(size, device=place)]
        exact += [functional.dropout(tensor.ones(size, device=place), 0.3)]
        close = [tensor.Tensor(size, place, dtype).gaussian(1, 2) for dtype in DTYPES[-2:]]
        close += [tensor.Tensor(size, place).uniform(-3, 0.7)]
        return [x.tolist() for x in exact], list(map(tensor.to_numpy, close))

    (exact, close), (expected_exact, expected_close) = draws(gpu), draws(None)
    assert exact == expected_exact
    assert_allclose(close, expected_close, atol=1e-5)


def test_threads_share_a_gpu(gpu):
    totals = {}

    def work(number):
        x = tensor.full(300, float(number), device=gpu)
        for _ in range(50):
            x = x + 1
        totals[number] = x.sum().item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: 300 * (number + 50) for number in range(4)}


def test_an_interrupt_leaves_the_gpu_to_other_threads():
    # These are compiled, as CuPy's objects are.
    lock = DeviceLock(SimpleNamespace(getDevice=int, setDevice=abs), 1, threading.RLock(), bool)

    def take_turns(count):
        for _ in range(count):
            with lock:
                pass

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
                take_turns(10**9)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    other = threading.Thread(target=take_turns, args=(1,), daemon=True)
    other.start()
    other.join(10)
    assert not other.is_alive()
