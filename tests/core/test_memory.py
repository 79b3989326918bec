"""Blocks, layouts, the pool, and tensors too large for 32-bit counts."""

import gc
import os
import sys

import numpy as np
import pytest
from operands import Draw, as_tensors

from cysinga import device, tensor

CPU = device.get_default_device()


def test_the_constructor():
    x = tensor.Tensor((4, 5), device=CPU, dtype=tensor.int32)
    assert (x.shape, x.strides, x.ndim, x.size) == ((4, 5), (20, 4), 2, 20)
    assert (x.dtype, x.device, x.is_contiguous(), x.T.is_contiguous()) == ("i4", CPU, True, False)
    assert x.to_device(CPU) is x.to_host() is x


def test_a_block_shares_its_count_with_its_sub_blocks():
    x = tensor.ones((4, 5))
    assert isinstance(x.block, tensor.Block)
    assert (x.block.size, x.block.offset, x.block.ref_count) == (80, 0, 1)
    rows = tensor.slice_rows(x, 1, 3)
    assert (rows.block.size, rows.block.offset) == (40, 20)
    assert rows.block.ref_count == x.block.ref_count == 2
    del rows
    assert x.block.ref_count == 1
    with pytest.raises(AttributeError):
        x.block.size = 1


def test_slice_rows_shares_memory_and_keeps_it_alive():
    x = tensor.arange(2000).reshape(2, 1000).T
    rows = tensor.slice_rows(x, 1, 3)
    rows += 1
    assert x[:4, 0].tolist() == [0, 2, 3, 3]
    del x
    tensor.zeros(2000, tensor.int64)
    assert rows.tolist() == [[2, 1002], [3, 1003]]


@pytest.mark.parametrize(
    "copy",
    [
        tensor.clone, tensor.sort, tensor.tril, tensor.clip, tensor.floor, tensor.Tensor.__pos__,
        lambda x: tensor.copy_rows(x, 0, 2), lambda x: tensor.copy_columns(x, 0, 2),
        lambda x: tensor.concatenate_rows([x]), lambda x: tensor.stack([x]), lambda x: x**1,
        lambda x: x.tile(1), lambda x: x.repeat(1), lambda x: x.roll(0), lambda x: x.sum(()),
        lambda x: tensor.pad(x, 0), lambda x: tensor.pad(x, 0, "edge"), lambda x: x[[0, 1]],
    ],
)  # fmt: skip
def test_a_copy_is_a_copy_even_where_a_view_would_do(copy):
    x = tensor.ones((2, 2))
    assert not np.shares_memory(np.asarray(copy(x)), np.asarray(x))


def test_reshape_copies_only_where_numpy_does():
    for seed in range(500):
        d = Draw(seed)
        array = d.array(d.shape((1, 4), least=1))
        cut = d.int(0, array.ndim)
        shape = d.pick((*array.shape[:cut], -1), (-1, *array.shape[cut:]), array.shape[::-1])
        x = as_tensors(array)
        shared = np.shares_memory(np.asarray(x.reshape(shape)), np.asarray(x))
        assert shared == np.shares_memory(array.reshape(shape), array)


def test_elementwise_results_keep_the_order_in_memory():
    x = tensor.ones((2, 3, 4, 5)).transpose(0, 3, 1, 2)
    for result in (x + 1, tensor.ones((5, 1, 1)) * x, x.exp(), x.clone(), x.softmax(1)):
        assert result.strides == x.strides


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_operations_leave_memory_flat():
    def twenty_operations(count):
        for _ in range(count):
            y = (x * w + 1).relu().T[1:].reshape(-1)
            y += 1
            y.sum().backward()
            np.asarray(-(x + x - x) * 2 / 3 > 0)

    x, w = tensor.ones((4, 4)), tensor.ones(4, requires_grad=True)
    twenty_operations(1000)
    gc.collect()
    stats, objects, resident = CPU.memory_stats(), sys.getallocatedblocks(), resident_bytes()
    twenty_operations(50_000)
    assert CPU.memory_stats() == stats
    assert sys.getallocatedblocks() - objects < 500
    if "ASAN_OPTIONS" not in os.environ:  # AddressSanitizer holds freed memory back
        assert resident_bytes() - resident < 2**20


def test_the_pool_is_bounded_and_can_be_emptied():
    gc.collect()
    CPU.empty_cache()
    for size in np.geomspace(2**10, 2**23, 150):
        tensor.zeros(int(size))
        stats = CPU.memory_stats()
        assert stats["cached"] <= min(stats["cache_limit"], 3 * stats["peak"] + 2**25)
    assert stats["cached"] > 2**25
    CPU.empty_cache()
    stats = CPU.memory_stats()
    assert (stats["cached"], stats["peak"]) == (0, stats["in_use"])


def test_broadcast_views_of_more_than_2_to_the_31_elements():
    row = tensor.zeros(2**16, tensor.uint8)
    row[-1] = 3
    x = row.broadcast_to((2**15 + 1, 2**16))
    assert (x.size, x.sum().item()) == (2**31 + 2**16, 3 * (2**15 + 1))
    long = tensor.ones(1).broadcast_to(2**31 + 1)
    assert (len(long), long[2**31].item(), len(long[::2])) == (2**31 + 1, 1, 2**30 + 1)
    with pytest.raises(ValueError, match="BLAS"):
        long @ long


@pytest.mark.skipif(CPU.memory_stats()["cache_limit"] < 2**30, reason="needs 8 GiB of memory")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    x = tensor.zeros(2**31 + 2**10, tensor.uint8)
    x += 1
    x[[2**31 + 5]] = 9
    assert (x.argmax().item(), x[2**31 + 4 :][:3].tolist()) == (2**31 + 5, [1, 9, 1])
    assert x.reshape(2, -1)[:, -1019].tolist() == [1, 9]
    assert x.reshape(-1, 2**10).max(0)[4:7].tolist() == [1, 9, 1]
    del x
    CPU.empty_cache()
