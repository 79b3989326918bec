"""What PyTorch's users take for granted."""

import copy
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
from compiled import assert_close, assert_same_as_eager, compiled, left_to_torch, torch

import cysinga as cs
from cysinga._torch.aten import RULES
from cysinga.graph import EagerWarning

nn, F = torch.nn, torch.nn.functional


def convnet():
    stage = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    return nn.Sequential(*stage, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4))


def images(count=4, size=10):
    return torch.randn(count, 3, size, size)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(6, 6)

    def forward(self, *inputs):
        return self.function(self.linear, *inputs)


def forward_and_back(*shape):
    def script(forward, _):
        x = torch.randn(shape, requires_grad=True)
        y = forward(x)
        y.square().sum().backward()
        return y, x.grad

    return script


def test_it_is_found_with_no_import():
    script = """if True:
        import sys, torch
        assert "cysinga" not in sys.modules
        print(torch.compile(torch.mm, backend="cysinga")(torch.ones(1, 3), torch.ones(3, 1)).item())
        assert "cysinga._core" in sys.modules"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "3.0\n"


def test_operator_samples():
    script = Path(__file__).with_name("operator_samples.py")
    done = subprocess.run([sys.executable, script, "--most", "3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


@pytest.mark.parametrize("dynamic", [None, True])
def test_training_with_changing_shapes(dynamic):
    def script(forward, model):
        optimizer, costs = torch.optim.SGD(model.parameters(), 0.1), []
        for count, size in [(4, 10), (3, 10), (5, 12), (1, 8), *((n, 10) for n in range(2, 20))]:
            optimizer.zero_grad()
            costs.append(F.cross_entropy(forward(images(count, size)), torch.arange(count) % 4))
            costs[-1].backward()
            optimizer.step()
        return costs

    assert not left_to_torch(assert_same_as_eager(convnet(), script, 5e-4, dynamic=dynamic))


def test_arithmetic_on_changing_lengths():
    def function(linear, x):
        y = linear(x)[:, 1:].reshape(-1, 3) / x.shape[1] ** 0.5
        return y[: len(y) // 2].cummax(0).values + torch.arange(len(y) // 2)[:, None]

    def script(*models):
        return [forward_and_back(2, length, 6)(*models) for length in (3, 8, 5)]

    assert_same_as_eager(Wrapped(function), script, dynamic=True)


def test_graph_breaks():
    def function(linear, x):
        y = linear(x)
        y = y.relu() if y.sum().item() > 0 else y.tanh()
        return linear(y)[y[:, 0] > 0]

    assert_same_as_eager(Wrapped(function), forward_and_back(9, 6))


def test_two_forwards_before_one_backward_and_a_kept_graph():
    def script(forward, _):
        results = [forward(images()) for _ in range(3)]
        cost = (results[0] * results[1]).sum()
        cost.backward(retain_graph=True)
        results.append(forward(images()))
        (cost + results[2].sum()).backward()
        return results

    assert_same_as_eager(convnet(), script)


def test_inputs_that_are_changed_in_place_and_aliased():
    def function(linear, a, b):
        a.mul_(2)
        b[:, 1:3] += 1
        return linear(a) + b.sum()

    def script(forward, _):
        x, y = torch.randn(2, 5, 6)
        results = forward(x, y), forward(x, x), forward(y[:3], y[1:])
        return *results, x, y

    assert_same_as_eager(Wrapped(function), script)


def test_tied_weights():
    model = nn.Sequential(nn.Embedding(9, 6, padding_idx=0), nn.Tanh(), nn.Linear(6, 9))
    model[2].weight = model[0].weight

    def script(forward, _):
        cost = F.cross_entropy(forward(torch.arange(9)), torch.arange(9).flip(0))
        cost.backward()
        return cost

    assert_same_as_eager(model, script)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_sees_writes_through_data(mode):
    def script(forward, model):
        results, x = [], images()
        for _ in range(3):
            with mode():
                results.append(forward(x))
            model[0].weight.data.mul_(1.5)
            model[1].running_var.data += 1
            model[5].weight.data = torch.randn(4, 32)
        return results

    assert_same_as_eager(convnet().eval(), script)


def test_batch_norm_between_its_modes():
    def script(forward, model):
        model[1].momentum = 0.3
        return [
            forward_and_back(4, 3, 8, 8)(forward, model.train(it)) for it in (True, False, True)
        ]

    assert_same_as_eager(convnet(), script)


def test_changing_a_saved_weight_is_noticed():
    model = nn.Linear(4, 4)
    y = compiled(model)(torch.randn(3, 4, requires_grad=True))
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_eager_mode_does_not_save_may_change_before_backward():
    def streaming(model, x, state):
        y = model(F.pad(state, (1, 2))).sin()
        state.copy_(x)
        return y + model(F.pad(x, (1, 2)))

    def script(forward, model):
        x, state = torch.randn(2, 3, 4, 9)
        y = forward(x, state)
        x.numpy()[:] = 0
        with torch.no_grad():
            model.linear[1].bias += 1
        y.square().sum().backward()
        return y, state

    model = Wrapped(streaming)
    model.linear = nn.Sequential(nn.Conv1d(4, 4, 4), nn.BatchNorm1d(4), nn.SiLU())
    assert_same_as_eager(model, script)


def test_batch_norm_that_is_recomputed():
    def recomputed(body, x):
        return torch.utils.checkpoint.checkpoint(body, x, use_reentrant=False)

    model = Wrapped(recomputed)
    model.linear = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=1), nn.SiLU())
    model.linear[1].num_batches_tracked = None  # which eager mode would count twice
    assert_same_as_eager(model, forward_and_back(5, 6))


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (torch.mul, (torch.tensor([1e-3]).half(), torch.tensor(65536.0))),
        (torch.div, (torch.tensor([6e4]).half(), torch.tensor(100_000))),
        (lambda x: (x < 256, x > -1, x == 257, x - 300), (torch.ones(2, dtype=torch.uint8),)),
        (lambda x: x * 2654435761, (torch.arange(3, dtype=torch.int32),)),
    ],
)
def test_numbers_beyond_a_dtype(function, operands):
    torch.testing.assert_close(compiled(function)(*operands), function(*operands))


def test_a_long_chain_of_views():
    def function(linear, x):
        x = linear(x)
        for _ in range(520):
            x = x[1:]
        return x.sin()

    assert_same_as_eager(Wrapped(function), forward_and_back(523, 6))


def test_autocast():
    def script(forward, _):
        with torch.autocast("cpu", torch.bfloat16):
            y = forward(images(16))
        y.float().square().sum().backward()
        return y

    assert_same_as_eager(convnet(), script, 3e-2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("tracks", [False, True])
def test_results_have_eager_strides_and_aliases(layout, tracks):
    def function(x, weight):
        y = F.conv2d(x, weight)
        heads = F.scaled_dot_product_attention(*[y.transpose(1, 2)] * 3)
        pooled, blank = F.adaptive_avg_pool2d(y, 1), torch.zeros(3, 2)
        return y, y[1:, 2], x.permute(3, 1, 0, 2), x.clone(), y.clone(), heads, pooled, blank

    x = images().contiguous(memory_format=layout)
    weight = torch.randn(5, 3, 3, 3, requires_grad=tracks)
    found, expected = compiled(function)(x, weight), function(x, weight)
    assert_close(found, expected)
    assert [y.stride() for y in found] == [y.stride() for y in expected]

    def sharing(results):
        addresses = [y.untyped_storage().data_ptr() for y in (x, *results)]
        return list(map(addresses.index, addresses))

    assert sharing(found) == sharing(expected)
    found[4].add_(1)


def test_as_strided_sees_the_traced_layout():
    model = Wrapped(lambda _, x: F.avg_pool2d(x, 2).as_strided((5, 4), (7, 2), 3) * 2)
    assert_same_as_eager(model, forward_and_back(2, 3, 8, 8))


def test_inputs_with_any_strides():
    x = torch.randn(8, 12)
    for given in (
        x[::2, 3:9],
        x[:6].T,
        x[:1, :6].expand(5, 6),
        torch._neg_view(x[:, :6]),
        x[:0, :6],
    ):
        linear = nn.Linear(6, 3)
        assert_close(compiled(linear)(given), linear(given))


def noisy(x):
    y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
    return F.dropout(y.sin(), 0.25) * F.dropout(x, 0.5)


def test_dropout_follows_the_seed():
    function, x = compiled(noisy), torch.randn(2, 3, 40, 8)
    results = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        results += [function(x), function(x)]
    assert [torch.equal(results[0], y) for y in results] == [True, False, True, *[False] * 3]
    dropped = compiled(nn.Dropout(0.25))(torch.ones(200, 200))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("recomputes", ["never", "inside", "outside"])
def test_gradients_use_the_same_noise(recomputes):
    def recomputing(function):
        return lambda x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

    function = compiled(recomputing(noisy) if recomputes == "inside" else noisy)
    function = recomputing(function) if recomputes == "outside" else function

    def seeded(x):
        torch.manual_seed(3)
        return function(x)

    x = torch.randn(1, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(seeded, x, fast_mode=True)


def test_what_we_lack_runs_in_torch_and_is_reported():
    def function(linear, x):
        y = torch.fft.fft(linear(x)).abs().lgamma()
        return linear(y.sort().values) + y.to(torch.int16).sum()

    model = Wrapped(function)
    names = assert_same_as_eager(model, forward_and_back(4, 6))
    assert {"_fft_r2c", "lgamma", "digamma", "sort", "_to_copy"} <= left_to_torch(names)
    with cs.profile() as profile:
        compiled(model)(torch.randn(4, 6))
    assert "% of the kernels' time in PyTorch: aten::_fft_r2c, " in profile.table()
    assert "linear Linear" in [row["name"] for row in profile.rows()]


def test_another_device_runs_in_torch():
    model = nn.TransformerEncoderLayer(8, 2, device="meta")
    compiled(model)(torch.empty(3, 2, 8, device="meta")).sum().backward()
    assert model.linear1.weight.grad.device.type == "meta"


def test_control_flow_custom_functions_and_transforms():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, g):
            return -g

    def function(linear, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (Reversed.apply(linear(x)),))
        attend = torch.func.vmap(lambda x: F.scaled_dot_product_attention(x, x, x))
        return attend(y.view(2, 1, 2, 6))

    assert_same_as_eager(Wrapped(function), forward_and_back(4, 6), fullgraph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: F.embedding(ids, x),
        lambda x, ids: F.cross_entropy(x, ids),
        lambda x, ids: x.gather(1, ids[:, None]),
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: ids // (ids * ids - ids[1] ** 2),
    ],
)
@pytest.mark.parametrize("bad", [-1, 3])
def test_bad_values_raise_torchs_errors(function, bad):
    x, ids, run = torch.randn(3, 3), torch.tensor([0, bad, 2]), compiled(function)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(x, ids)
    with pytest.raises(expected.type) as found:
        run(x, ids)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("name", ["aten::mm", "aten::addmm"])
def test_a_rule_that_fails_leaves_its_segment_to_torch(monkeypatch, name):
    def broken(*_, **__):
        raise ValueError("no")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stage = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.SiLU())
            self.last = nn.Linear(64, 2)

        def forward(self, x):
            y = self.stage(F.pad(x.tanh(), (0, 1, 0, 1)))
            return self.last(F.scaled_dot_product_attention(y, y, y).flatten(1))

    monkeypatch.setitem(RULES, name, RULES[name]._replace(function=broken))
    with warnings.catch_warnings(), pytest.warns(EagerWarning, match="raised ValueError: no"):
        names = assert_same_as_eager(Net(), forward_and_back(5, 3, 8, 8))
    assert name.removeprefix("aten::") in left_to_torch(names)


def test_it_follows_torchs_precision_and_leaves_ours():
    a, b, product = torch.randn(300, 400), torch.randn(400, 300), compiled(torch.mm)
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        found = product(a, b)
        assert cs.get_matmul_precision() == "highest"
        cs.set_matmul_precision(precision)
        expected = cs.tensor.from_dlpack(a) @ cs.tensor.from_dlpack(b)
        cs.set_matmul_precision("highest")
        assert torch.equal(found, torch.from_dlpack(expected))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_it_runs_on_torchs_threads():
    script = """if True:
        import os, torch
        torch.set_num_threads(1)
        x, product = torch.ones(500, 500), torch.compile(torch.mm, backend="cysinga")
        product(x, x)
        torch.set_num_threads(3)
        for call in (lambda: product(x, x), lambda: x.exp()):
            before = len(os.listdir("/proc/self/task"))
            call()
            print(len(os.listdir("/proc/self/task")) - before)"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script]).split() == [b"2", b"0"]


class Doubled(torch.utils.data.Dataset):
    def __init__(self):
        self.product = compiled(lambda x: (x @ x).sum())

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.product(torch.full((300, 300), float(index)))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_workers_that_fork():
    data = Doubled()
    expected = [data[index].item() for index in range(4)]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert [y.item() for y in torch.utils.data.DataLoader(data, **options)] == expected


def test_threads_share_a_model():
    model, inputs, found = convnet().eval(), [images(8, 40) for _ in range(3)], {}
    forward = torch.no_grad()(compiled(model))
    forward(inputs[0])

    def work(number):
        found[number] = [forward(inputs[number]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for number, x in enumerate(inputs):
        assert_close(found[number], [model(x)] * 10)


def test_results_can_be_copied_and_pickled():
    y = torch.no_grad()(compiled(convnet()))(images())
    assert_close(
        [copy.deepcopy(y), pickle.loads(pickle.dumps(y)), y.share_memory_()], [y.clone()] * 3
    )


def test_other_back_ends_are_left_as_they_were():
    x = torch.randn(2, 3, 40, 8)
    compiled(noisy)(x)
    with cs.profile() as profile:
        torch.compile(noisy, backend="aot_eager")(x)
    assert not profile.rows()
    with pytest.raises(Exception, match="has no options"):
        compiled(torch.sin, options={"max_autotune": True})(x)
