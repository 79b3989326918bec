"""Exporting users' own tensor code, and refusing what a graph could not repeat."""

import cProfile
import io
import pdb
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from exporting import Calling, Exported

import cysinga as cs
from cysinga import autograd, functional, graph, layer, tensor
from cysinga._core import dtype_code, empty_like, launch, observer


def noise(batch, sample=(4, 6)):
    return np.random.default_rng(batch).standard_normal((batch, *sample)).astype("float32")


def written_in_pieces(x):
    y = tensor.zeros((len(x), 4, 8))
    row = y[:, 1]
    for step in range(4):
        y[:, step, 1:-1] = x[:, step] * step
    y[0] += 1
    y[-1, ::2, ::-3] = 5
    y.mT[:, 2] *= 3
    y.diagonal(1, 1, 2)[...] -= x[:, :, 0]
    return y, row


def written_through_an_alias(x):
    y = x * 2
    flat = y.reshape(len(x), -1).detach()
    flat[:, 5:] = 0
    y += 1
    return flat


def written_by_index(x):
    x[x < -1] = 0
    x[x[:, :, 0] > 0] = tensor.arange(6)
    x[np.arange(len(x)), x[:, :, 1].argmax(1), 2] = 9
    return x.scatter_add(x.argsort(2)[..., :2], 1.0, 2)


class Cubed(autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x, x.sum(1)


def attention(x):
    heads = x.reshape(x.shape[0], 4, 2, 3).transpose(0, 2, 1, 3)
    causal = tensor.arange(x.shape[1])[:, None] >= tensor.arange(x.shape[1])
    scores = tensor.where(causal, heads @ heads.mT / 3**0.5, -np.inf)
    return tensor.einsum("bhts,bhsd->bthd", scores.softmax(), heads).reshape(x.shape)


replayed = graph.replay(lambda x: (x + 1).relu())
TEMPERATURE, KEPT = tensor.full((), 2.0), tensor.from_numpy(np.array([True, False, True, True]))

ACCEPTED = {
    "flattened": lambda x: x.reshape(x.shape[0], -1),
    "merged with the batch": lambda x: x.reshape(-1, 6).tanh().reshape(len(x), 2, 12),
    "batch in the middle": lambda x: x.transpose(1, 0, 2).cumsum(1).reshape(4, -1),
    "pairs of samples": lambda x: (x[:, 0] @ x[:, 1].T).flatten(),
    "pairs with features": lambda x: (x[:, None, 0] - x[None, :, 1]).reshape(len(x), len(x), 2, 3),
    "across the batch": lambda x: x - x.mean(0) + x.var(0) + x.max(0) + x.flip(0) + x.roll(1, 0),
    "batch size as a number": lambda x: x.sum(0) / len(x) + x[0] * (1 / len(x)) + len(x) ** 0.5,
    "counting samples": lambda x: (
        x[:, 0] + tensor.arange(len(x))[:, None] + tensor.eye(len(x)).sum()
    ),
    "arrays of the batch's size": lambda x: x[:, 0] + np.ones((len(x), 6), "float32"),
    "slices": lambda x: (x[:, ::-1, None, 1:5:2], x[..., -1], x[0], x[-1, 2:], x[:, [2, 0], 1:]),
    "the first of many samples": lambda x: x[:1000].exp(),
    "joined": lambda x: tensor.concatenate([x, tensor.zeros((len(x), 1, 6)), *x.split(2, 1)], 1),
    "an empty past": lambda x: tensor.concatenate([tensor.zeros((len(x), 0, 6)), x[:, :0], x], 1),
    "doubled batch": lambda x: tensor.concatenate([x, -x]).relu().split(2)[1],
    "broadcast token": lambda x: tensor.ones((1, 1, 6)).broadcast_to((len(x), 1, 6)) + x[:, :1],
    "picked": lambda x: (x.gather(x.argmax(2, keepdims=True), 2), *x.topk(2), x.sort(0)),
    "summed by group": lambda x: tensor.zeros((6, 6)).scatter_add(
        (rows := x.reshape(-1, 6)).argsort(), rows, 0
    ),
    "padded": lambda x: tensor.pad(x, [(0, 0), (1, 2), (2, 0)], "reflect").tile((1, 2)),
    "three factors": lambda x: tensor.einsum("bij,bkj,bkl->bil", x, x, x),
    "loss": lambda x: functional.softmax_cross_entropy(x[:, 0], x[:, 1].argmax(1)),
    "constants read on the host": lambda x: x[:, KEPT] / TEMPERATURE.item(),
    "function": lambda x: Cubed.apply(x),
    "replayed": lambda x: replayed(x),
    "input and repeats": lambda x: (x, y := x + 1, y, TEMPERATURE),
    "deeper than the stack": lambda x: sum([x] * (sys.getrecursionlimit() + 50), x),
    **{f.__name__: f for f in (attention, written_in_pieces, written_through_an_alias)},
    "written_by_index": written_by_index,
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_tensor_code_is_exported_for_any_batch_size(name, tmp_path):
    exported = Exported(Calling(ACCEPTED[name]), noise(2), tmp_path)
    for batch in (1, 6, 24):
        exported.check(noise(batch))


@pytest.mark.parametrize(
    "name", ["counting samples", "joined", "attention", "written_in_pieces", "written_by_index"]
)
def test_a_model_that_was_loaded_is_exported_again(name, tmp_path):
    first = Exported(Calling(ACCEPTED[name]), noise(2), tmp_path)
    expected = first(noise(7))
    second = Exported(cs.onnx.load(first.path), noise(1), tmp_path)
    for found, wanted in zip(second(noise(7)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_views_that_cancel_leave_no_nodes(tmp_path):
    model = Calling(lambda x: x.mT.contiguous().mT[...].reshape(-1, 24).reshape(x.shape).relu())
    assert Exported(model, noise(2), tmp_path).operators == ["Relu"]


def test_inputs_and_outputs_are_named_by_their_keys_and_places(tmp_path):
    table = layer.Parameter(tensor.randn((10, 3)))

    def function(ids, mask):
        vectors = table[ids] * mask[..., None]
        return {"pooled": vectors.sum(1), "mask": ~mask, "each": (vectors, ids + 1)}

    def inputs(batch):
        ids = np.random.default_rng(batch).integers(0, 10, (batch, 5), "int32")
        return {"ids": ids, "mask": ids > 2}

    exported = Exported(Calling(function, table=table), inputs(1), tmp_path)
    exported.check(inputs(8))
    found = exported.proto.graph
    assert [x.name for x in found.input] == ["ids", "mask"]
    assert [x.name for x in found.output] == ["pooled", "mask_output", "each_0", "each_1"]
    assert "table" in [x.name for x in found.initializer]

    exported = Exported(Calling(function), tuple(inputs(3).values()), tmp_path)
    exported.check(tuple(inputs(6).values()))
    assert [x.name for x in exported.proto.graph.input] == ["input_0", "input_1"]


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def changed_on_another_thread(x):
    on_another_thread(tensor.scale, 2, x)
    return x


def hiding_the_error(x):
    try:
        return x * x.max().item()
    except ValueError:
        return x


def with_a_strange_kernel(x):
    y = empty_like(x)
    launch("relu_gradient_a", (y,), (x, x), (dtype_code(x.dtype),))
    return y


TOTAL, BEFORE = tensor.zeros(()), [tensor.zeros(6)]


def remembering(x):
    BEFORE[0] = BEFORE[0] + x.sum((0, 1))
    return x + BEFORE[0]


READS, BRANCHES = "reads values that depend on the input", "branches or loops on the batch size"
REFUSED = {
    "if": (lambda x: x if x.sum() > 0 else -x, rf"<lambda> \(.*_tracing.py:\d+\) {READS}"),
    "mask": (lambda x: x[x > 0], READS),
    "shape": (lambda x: x[:, :1].broadcast_to((len(x), (x < 99).all() + 1, 6)), READS),
    "values by mask": (lambda x: x.__setitem__(x < 99, x.flatten()) or x, READS),
    "caught": (hiding_the_error, READS),
    "numpy": (lambda x: tensor.from_numpy(np.asarray(x) * 2), "shares a tensor's memory"),
    "dlpack": (lambda x: tensor.from_numpy(np.from_dlpack(x)), "shares a tensor's memory"),
    "odd batches": (lambda x: x.relu() if len(x) % 2 else x.tanh(), f"{BRANCHES}: it has Relu"),
    "large batches": (lambda x: x.relu() if len(x) > 100 else x, BRANCHES),
    "the example's batch": (lambda x: x.relu() if len(x) == 17 else x, BRANCHES),
    "loop": (lambda x: tensor.stack([row * 2 for row in x]), BRANCHES),
    "half": (lambda x: x[: len(x) // 2], r"\[1\] for a batch of 3, \[2\] for a batch of 4"),
    "one sample": (lambda x: x if len(x) > 1 else x * 2, "for a batch of 1, the graph's output"),
    "sevens": (lambda x: x * 2 if len(x) % 7 == 0 else x, "for a batch of 7, the graph's output"),
    "one size": (lambda x: x.reshape(17, 24), "takes the example's batch of 17, but not one of 3"),
    "random": (lambda x: x + tensor.randn(x.shape), "draws random numbers"),
    "numpy's random": (lambda x: x + np.random.default_rng().random(), "changes from call to call"),
    "state": (lambda x: tensor.axpy(1, x.sum(), TOTAL), "keeps no state"),
    "remembering": (remembering, "kept from the last call"),
    "thread": (lambda x: x + on_another_thread(tensor.max, x), "made on another thread"),
    "changed by a thread": (changed_on_another_thread, "changed by another thread"),
    "kernel": (with_a_strange_kernel, "kernel 'relu_gradient_a', which has no ONNX form"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_repeat_is_refused_and_nothing_is_lost(name, tmp_path):
    (function, message), path = REFUSED[name], tmp_path / "model.onnx"
    model = Calling(function)
    path.write_text("the last one")
    with pytest.raises(ValueError, match=message):
        cs.onnx.export(model, noise(17), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "the last one")
    assert (model.training, autograd.is_grad_enabled()) == (True, True)
    assert (observer(), sys.getprofile()) == (None, None)


@pytest.mark.parametrize("name", ["loop", "half", "one size"])
def test_a_fixed_batch_may_be_relied_on(name, tmp_path):
    Exported(Calling(REFUSED[name][0]), noise(17), tmp_path, fixed_batch=True).check(-noise(17))


def test_a_blank_example_does_not_hide_a_branch(tmp_path):
    with pytest.raises(ValueError, match="for a batch of 1"):
        cs.onnx.export(
            Calling(REFUSED["one sample"][0]), np.zeros((1, 4), "float32"), tmp_path / "m"
        )


def test_without_onnx_runtime_the_importer_verifies(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        with pytest.raises(ValueError, match="for a batch of 1"):
            cs.onnx.export(Calling(REFUSED["one sample"][0]), noise(1), tmp_path / "m")
        exported = Exported(Calling(attention), noise(1), tmp_path)
    exported.check(noise(6))


def test_a_graph_that_nothing_can_run_is_written_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(RuntimeWarning, match="has not been checked.*dtype uint64") as caught:
        cs.onnx.export(Calling(lambda x: x << 2), np.ones((1, 3), "int64"), tmp_path / "m")
    assert (caught[0].filename, (tmp_path / "m").exists()) == (__file__, True)


def test_weights_too_large_for_one_file_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("cysinga.onnx._export.writer._MOST_BYTES", 100)
    with pytest.raises(ValueError, match="over the 2 GiB"):
        cs.onnx.export(layer.Linear(6, 5), noise(1), tmp_path / "m")


def test_bad_arguments_are_named(tmp_path):
    path, model = tmp_path / "model.onnx", layer.Linear(6, 2)
    for arguments, error, message in (
        ((lambda x: x, noise(1), path), TypeError, "expected a Model or a Layer, not function"),
        ((model, "text", path), TypeError, "expected an array of numbers"),
        ((model, (), path), ValueError, "has no inputs"),
        ((model, noise(0), path), ValueError, "a row for every sample"),
        ((Calling(tensor.add), (noise(1), noise(2)), path), ValueError, "a row for every sample"),
        ((model, noise(1, (5,)), path), ValueError, "^Linear"),
        ((Calling(len), noise(1), path), TypeError, "forward must return a Tensor"),
        ((model, noise(1), tmp_path / "absent" / "m"), FileNotFoundError, "absent"),
    ):
        with pytest.raises(error, match=message):
            cs.onnx.export(*arguments)
    assert not list(tmp_path.iterdir())


def test_other_threads_and_profilers_are_left_alone(tmp_path):
    seen, main = [], threading.current_thread()

    def elsewhere():
        assert threading.current_thread() is not main
        seen.append((sys.getprofile(), observer(), (tensor.ones(3) * 2).sum().item()))

    with cProfile.Profile() as profiler, cs.profile():
        timer = observer()
        Exported(Calling(lambda x: on_another_thread(elsewhere) or x + 1), noise(1), tmp_path)
        assert observer() is timer
        noise(1)
    assert set(seen) == {(None, None, 6)}
    assert [e.callcount for e in profiler.getstats() if e.code is noise.__code__] == [2]


def test_it_works_at_a_debuggers_prompt(tmp_path):
    found, before, said = [], sys.gettrace(), io.StringIO()

    def export():
        debugger = sys.gettrace()
        found.append(Exported(Calling(attention), noise(1), tmp_path))
        found.append(sys.gettrace() is debugger)

    commands = io.StringIO("export()\ncontinue\n")
    try:
        pdb.Pdb(stdin=commands, stdout=said, nosigint=True, readrc=False).run(
            "pass", {"export": export}
        )
    finally:
        sys.settrace(before)
    assert found[1:] == [True], said.getvalue()
    found[0].check(noise(6))


def test_a_profile_function_is_put_back(tmp_path):
    def hook(*_):
        pass

    sys.setprofile(hook)
    try:
        Exported(Calling(attention), noise(1), tmp_path)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
