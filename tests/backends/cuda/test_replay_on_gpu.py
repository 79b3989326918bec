"""Graph mode as CUDA graphs."""

import gc

import numpy as np
import pytest
from cases import CASES
from numpy.testing import assert_array_equal
from operands import as_tensors, leaves

import cysinga as cs
from cysinga import autograd, functional, graph, tensor
from cysinga._graph import compiler
from cysinga._ops import resampling


def mixed(x, y):
    z = tensor.tanh(x * y + 1) * x - y
    return z, z.sum(axis=0)


def test_a_step_is_one_graph_between_two_copies(gpu, counts):
    step = graph.replay(mixed)
    x, y = tensor.rand((9, 8), device=gpu), tensor.rand(8, device=gpu)
    step(x, y)
    assert counts["graphs"] == 0
    step(x, y)
    counts.clear()
    step(x.clone(), y)
    assert counts == {"launches": 1 + 2, "graphs": 1}


def test_replays_give_eager_bits_in_fresh_results_whatever_else_is_allocated(gpu):
    step, kept = graph.replay(mixed), []
    for turn in range(5):
        x, y = tensor.randn((40, 33), device=gpu)[::-2, 1:], tensor.randn(32, device=gpu)
        kept.append((step(x, y), mixed(x, y), tensor.zeros(1000 * turn, device=gpu)))
        gpu.empty_cache()
    for replayed, eager, bystander in kept:
        assert [z.tolist() for z in replayed] == [z.tolist() for z in eager]
        assert not bystander.any()


def test_elementwise_operations_fuse_into_one_kernel(gpu):
    step = graph.replay(lambda x, y: tensor.tanh(x * y + 1) * x - y)
    x = tensor.rand(50, device=gpu)
    step(x, x + 1)
    with cs.profile() as profile:
        step(x, x.clone())
    names = [row["name"] for row in profile.rows("operation") if row["name"] != "copy"]
    assert names == ["multiply + add + tanh + multiply + subtract"]


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if not case.reads_values and "__" not in case.name][::7],
    ids=lambda case: case.name,
)
@pytest.mark.filterwarnings("ignore::cysinga.graph.EagerWarning")
def test_cases_replay(case, gpu, check):
    for call in case.examples(2):

        def function(*arguments, options=call.options):
            return case.function(*arguments, **options)

        if all(isinstance(x, np.ndarray | int | float) for x in leaves(call.arguments, object)):
            step = graph.replay(function)
            for _ in range(3):
                check(step(*call.tensors(gpu)), call)


def test_writes_reach_a_strided_argument_and_spare_its_gaps(gpu):
    @graph.replay
    def step(part):
        part += 1

    for _ in range(3):
        whole = tensor.zeros((4, 5), tensor.uint8, device=gpu)
        step(whole[::-1, 1::2])
        assert whole.tolist() == [[0, 1, 0, 1, 0]] * 4


def test_hundreds_of_gradients_accumulate(gpu):
    weights = [tensor.full(3, float(n), device=gpu, requires_grad=True) for n in range(140)]
    step = graph.replay(lambda x: (tensor.stack(weights) * x).sum().backward())
    for value in range(1, 5):
        step(tensor.full(3, float(value), device=gpu))
    assert [w.grad.tolist() for w in weights] == [[10] * 3] * 140


def test_each_replay_draws_new_numbers(gpu):
    def masks(function):
        cs.seed(3)
        return [function(tensor.ones(64, device=gpu)).tolist() for _ in range(4)]

    replayed = masks(graph.replay(functional.dropout))
    assert replayed == masks(functional.dropout)
    assert replayed[2] != replayed[3]


def test_work_on_weights_is_redone_when_they_change(gpu):
    weight = tensor.ones(4, device=gpu)
    step = graph.replay(lambda x: x * weight.sum())
    with autograd.no_grad():
        for value in (1, 1, 1, 2, 2, 2, 3):
            if value != weight[0].item():
                weight.set_value(value)
            assert step(tensor.ones(2, device=gpu)).tolist() == [4 * value] * 2


def test_programs_share_an_arena_that_grows_and_goes_with_them(gpu):
    gc.collect()
    before = gpu.memory_stats()["in_use"]
    step = graph.replay(mixed)
    for rows in (3, 3, 3, 900, 3, 900, 3, 900):
        x = as_tensors(np.arange(rows * 2.0).reshape(rows, 2), gpu)
        assert_array_equal(tensor.to_numpy(step(x, x[0])[1]), tensor.to_numpy(mixed(x, x[0])[1]))
    del step, x
    gc.collect()
    assert gpu.memory_stats()["in_use"] <= before


def test_a_fault_in_a_graph_is_reported(gpu):
    step = graph.replay(lambda x, index: x[index] * 2)
    x = tensor.arange(4.0, device=gpu)
    for index in (0, 1, 2):
        assert step(x, tensor.full(1, index, device=gpu)).item() == 2 * index
    with pytest.raises(IndexError, match="4 is out of bounds"):
        step(x, tensor.full(1, 4, device=gpu)).item()


def test_a_failed_capture_warns_once_and_replays_launch_by_launch(
    gpu, emulated, counts, monkeypatch
):
    gc.collect()
    monkeypatch.setattr(emulated, "refuses_capture", True)
    x, steps = tensor.rand((3, 3), device=gpu), [graph.replay(mixed) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="launch by launch") as caught:
        results = [step(x, x[0])[1].tolist() for step in steps * 3]
    assert results == [mixed(x, x[0])[1].tolist()] * 6
    assert (len(caught), counts["graphs"]) == (1, 0)


def test_a_step_on_two_devices_runs_eagerly(gpu):
    step = graph.replay(lambda x: (x + 1).clone(gpu) * 2)
    with pytest.warns(graph.EagerWarning, match="more than one device"):
        results = [step(tensor.full(2, float(n))).tolist() for n in range(3)]
    assert results == [[2, 2], [4, 4], [6, 6]]


@pytest.mark.filterwarnings("ignore::cysinga.graph.EagerWarning")
@pytest.mark.parametrize("breaks", [False, True])
def test_recording_needs_no_more_memory_than_running(gpu, emulated, counts, monkeypatch, breaks):
    @graph.replay
    def step(x):
        early = x * 2
        for _ in range(20):
            x = x.cumsum(0)[::-1][:1].broadcast_to(x.shape) * 0 + x + 1
        return x + early * (early[0].item() if breaks else 2)

    x = tensor.ones(2000, device=gpu)
    gc.collect()
    monkeypatch.setattr(compiler, "LARGE_BYTES", 0)
    monkeypatch.setattr(emulated, "capacity", emulated.used + 9 * x.size * 4)
    counts.clear()
    assert [step(x)[-1].item() for _ in range(3)] == [25] * 3
    assert (counts["graphs"], counts["trims"]) == ((0, 0) if breaks else (2, 1))


def test_resizing_tables_are_made_outside_a_recording_and_outlive_their_cache(gpu):
    def resized(x):
        return functional.interpolate(functional.group_norm(x, 2), (11, 3), mode="bilinear")

    step, x = graph.replay(resized), tensor.randn((2, 4, 5, 6), device=gpu)
    for _ in range(3):
        replayed = step(x.clone())
        resampling._taps.cache_clear()
        gc.collect()
        assert replayed.tolist() == resized(x).tolist()
