"""The Op record and its dispatch: composites, missing kernels, upcasting and the tracer."""

import contextlib
import threading

import numpy as np
import pytest
from cases import CASES
from exporting import Calling, Exported
from network_calls import CALLS
from operands import leaves

import cysinga as cs
from cysinga import autograd, tensor
from cysinga._core import launch
from cysinga._engine.observer import Observer, observed_by, unobserved
from cysinga._engine.op import ALL, OPS, Op, composite, set_tracer
from cysinga._ops.elementwise import Elementwise

FUSED = {name for name, op in OPS.items() if op.forward and op.composite}
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)


class Calls(Observer):
    """The ops that were called, and the kernels that were launched inside and outside them."""

    def __init__(self):
        super().__init__()
        self.ops, self.kernels, self.stray, self.depth = set(), set(), set(), 0

    def __call__(self, op, arguments):
        self.ops.add(op.__name__)
        self.depth += 1
        try:
            return op.redispatch(arguments)
        finally:
            self.depth -= 1

    def launch(self, kernel, *arguments):
        (self.kernels if self.depth else self.stray).add(kernel)
        with unobserved():
            launch(kernel, *arguments)


@contextlib.contextmanager
def noted():
    previous = set_tracer(calls := Calls())
    try:
        with observed_by(calls):
            yield calls
    finally:
        set_tracer(previous)


@pytest.fixture
def without_fused_kernels(monkeypatch):
    cpu = cs.device.get_default_device()
    return lambda: monkeypatch.setattr(cpu, "_kernels", cpu._kernels - FUSED)


@pytest.fixture
def own_ops():
    before = dict(OPS)
    yield
    OPS.clear()
    OPS.update(before)


def test_every_op_has_a_case_and_launches_all_the_arithmetic():
    with noted() as calls:
        for call in CALLS:
            call.function(*call.operands("float32"))
        for case in CASES:
            for call in () if case.in_place else case.examples(8):
                arguments = call.tensors()
                for x in leaves(arguments, tensor.Tensor):
                    x.requires_grad = x.dtype.kind == "f"
                case.function(*arguments, **call.options)
        for x in tensor.ones(3), tensor.ones(3, requires_grad=True) * 1:
            x[[0, 2]] = x.detach()[1].item()
        tensor.rand(1)
    assert calls.stray <= {"copy"}  # the engine's upcast, and Tensor's constructor
    rows = {name for name, op in OPS.items() if isinstance(op, Elementwise)}
    assert set(OPS) - calls.ops - rows <= {"pad_or_cut"}  # the importer's, once that is loaded


def test_each_fused_op_is_named_after_its_kernel():
    assert {"attention", "layer_norm", "softmax"} <= FUSED
    assert cs.device.get_default_device()._kernels >= FUSED


@each_call
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
def test_a_kernel_equals_its_composite(call, dtype, tolerance, without_fused_kernels):
    expected = call.results(dtype)
    cs.seed(0)
    without_fused_kernels()
    with noted() as calls:
        found = call.results(dtype)
    assert not (calls.kernels | calls.stray) & FUSED
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * abs(theirs).max(initial=1))


@each_call
def test_float16_is_computed_in_float32_and_rounded_once(call):
    found = call.results("float16")
    cs.seed(0)
    for ours, wide in zip(found, call.results("float32"), strict=True):
        assert ours.dtype == (
            np.float16 if call.name != "accuracy" and wide.dtype == np.float32 else wide.dtype
        )
        wide = wide.astype(float)
        np.testing.assert_allclose(ours, wide, 0, 2e-3 * abs(wide).max(initial=1))


def test_a_net_trains_alike_on_a_device_without_the_fused_kernels(without_fused_kernels, rng):
    def trained():
        cs.seed(0)
        norms = cs.layer.BatchNorm2d(), cs.layer.LRN(3), cs.layer.GroupNorm(2)
        head = cs.layer.Flatten(), cs.layer.LayerNorm(64), cs.layer.Linear(3)
        net = cs.FeedForwardNet([cs.layer.Conv2d(4, 3), *norms, *head])
        net.compile(cs.opt.SGD(lr=0.05), cs.loss.SoftmaxCrossEntropy())
        return [net.train_on_batch(x, np.arange(6) % 3)[0].item() for _ in range(4)]

    x = rng.standard_normal((6, 2, 6, 6), "float32")
    expected = trained()
    without_fused_kernels()
    np.testing.assert_allclose(trained(), expected, 1e-4)
    assert expected[-1] < expected[0] / 2


@pytest.mark.usefixtures("own_ops")
def test_a_composite_alone_has_gradients_float16_replay_and_export(tmp_path, rng):
    @composite("unit_length", upcast=ALL)
    def unit_length(x, axis):
        return x / (x * x).sum(axis, keepdims=True).sqrt()

    x = rng.standard_normal((4, 5))
    assert autograd.gradcheck(unit_length, (tensor.from_numpy(x, requires_grad=True), 1))
    large = unit_length(tensor.full(4, 1000.0, "float16"), 0)  # whose squares would overflow
    assert (large.dtype, large.tolist()) == (tensor.float16, [0.5] * 4)
    step = cs.graph.replay(lambda x: unit_length(x, 1))
    for rows in x, x * x:
        expected = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        np.testing.assert_allclose(step(tensor.from_numpy(rows)), expected)
    x = x.astype("float32")
    Exported(Calling(lambda x: unit_length(x, 1)), x, tmp_path).check(x[:3])


@pytest.mark.usefixtures("own_ops")
def test_only_the_listed_operands_are_upcast_and_they_decide_the_result():
    seen = []

    @composite("probe", upcast=(0, 1))
    def probe(*operands):
        seen[:] = [x.dtype.name for x in operands]
        return operands[0] * 2, operands[0] > 0

    half, single = tensor.ones(2, "float16"), tensor.ones(2)
    assert [y.dtype.name for y in probe(half, half, half)] == ["float16", "bool"]
    assert seen == ["float32", "float32", "float16"]
    assert probe(half, single)[0].dtype == probe(single, single, half)[0].dtype == np.float32


def test_a_name_is_taken_once():
    with pytest.raises(ValueError, match="already one named 'sum'"):
        Op("sum", abs)


def test_a_tracer_sees_its_own_thread_alone():
    x = tensor.ones(3)
    with noted() as calls:
        thread = threading.Thread(target=x.sum)
        thread.start()
        thread.join()
        x.transpose()
    assert calls.ops == {"permute"}
