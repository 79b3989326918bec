"""Volumes, padding modes, cells, the decoder layer and collections of layers."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import autograd, layer, loss, opt, tensor

VOLUMES = 2, 4, 5, 6, 4
CASES = [
    ("Conv3d", (4, 6, 3), {"padding": 1, "groups": 2}, [VOLUMES]),
    ("Conv3d", (4, 2, 2), {"padding": "same", "padding_mode": "replicate"}, [VOLUMES[1:]]),
    ("Conv2d", (4, 2, 3), {"padding": (2, 1), "padding_mode": "reflect"}, [(2, 4, 5, 6)]),
    ("Conv1d", (4, 2, 4), {"padding": "same", "padding_mode": "circular"}, [(4, 7)]),
    ("ConvTranspose3d", (4, 2, 2), {"stride": 2}, [VOLUMES]),
    ("ConvTranspose2d", (4, 2, 2), {}, [(4, 3, 3)]),
    ("BatchNorm3d", (4,), {}, [VOLUMES]),
    ("InstanceNorm3d", (4,), {"affine": True}, [VOLUMES]),
    ("InstanceNorm2d", (4,), {}, [(4, 3, 3)]),
    ("MaxPool3d", (2,), {}, [VOLUMES]),
    ("AvgPool3d", (2,), {}, [VOLUMES[1:]]),
    ("AdaptiveAvgPool3d", (2,), {}, [VOLUMES]),
    ("AdaptiveMaxPool3d", (3,), {}, [VOLUMES]),
    ("AdaptiveMaxPool1d", (3,), {}, [(2, 7)]),
    ("Dropout3d", (0.0,), {}, [VOLUMES[1:]]),
    ("GLU", (), {}, [(3, 4)]),
    ("PixelShuffle", (2,), {}, [VOLUMES[:4]]),
    ("PixelUnshuffle", (2,), {}, [VOLUMES]),
    ("GRUCell", (3, 5), {}, [(2, 3), (2, 5)]),
    ("GRUCell", (3, 5), {"bias": False}, [(3,)]),
    ("LSTMCell", (3, 5), {}, [(2, 3), [(2, 5), (2, 5)]]),
    ("LSTMCell", (3, 5), {}, [(3,)]),
    ("TransformerDecoderLayer", (8, 2, 6, 0.0), {"batch_first": True}, [(2, 3, 8), (2, 5, 8)]),
    (
        "TransformerDecoderLayer",
        (8, 2, 6, 0.0, "gelu"),
        {"norm_first": True},
        [(3, 2, 8), (5, 2, 8), (3, 3), (3, 5), (2, 3), (2, 5)],
    ),
]


def made(shapes, make):
    random = np.random.default_rng(0)

    def one(shape):
        return (
            tuple(map(one, shape)) if isinstance(shape, list) else make(random.normal(size=shape))
        )

    return list(map(one, shapes))


@pytest.mark.parametrize(("name", "sizes", "options", "shapes"), CASES, ids=lambda it: str(it)[:24])
def test_values_and_a_gradient_penalty_are_pytorchs(name, sizes, options, shapes):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn, name)(*sizes, **options).double()
    dtype = {"dtype": "float64"} if theirs.state_dict() or "Norm" in name else {}
    ours = getattr(layer, name)(*sizes, **options, **dtype)
    ours = pickle.loads(pickle.dumps(layer.from_config(ours.to_config())))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    def run(module, make, grad):
        x, *others = made(shapes, make)
        x.requires_grad = True
        y = module(x, *others)
        y = y[0] * y[1] if isinstance(y, tuple) else y
        (slope,) = grad(y.sin().sum(), x, create_graph=True)
        (slope * slope).sum().backward()
        return [y.detach(), x.grad, *(p.grad for p in module.parameters())]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = run(theirs, torch.tensor, torch.autograd.grad)
    for found, wanted in zip(run(ours, tensor.from_numpy, autograd.grad), expected, strict=True):
        assert_allclose(found, wanted.numpy(), 1e-8, 1e-10, strict=True)


def test_a_batch_that_lacks_its_channels_is_not_taken_for_one_sample():
    for conv in layer.Conv2d(4, 3), layer.Conv2d(1, 4, 3):
        with pytest.raises(ValueError, match=r"batch, channels, height, width.*\(8, 6, 6\)"):
            conv(tensor.ones((8, 6, 6)))


def test_a_net_of_volumes_learns_saves_and_exports(rng, tmp_path):
    x = rng.standard_normal((64, 1, 4, 6, 6), np.float32)
    y = np.arange(64) % 2
    x[y == 1, :, 1::2] += 1
    conv = layer.Conv3d(4, 3, padding=1, padding_mode="reflect")
    parts = conv, layer.BatchNorm3d(), layer.ReLU(), layer.MaxPool3d(2), layer.Flatten()
    net = cs.FeedForwardNet([*parts, layer.Linear(2), layer.LogSoftmax()])
    net.compile(opt.Adam(lr=0.01), loss.NLL())
    assert net.fit(x, y, epochs=10, verbose=False)[-1]["loss"] < 0.05
    net.save(tmp_path / "net")
    assert cs.load(tmp_path / "net").evaluate(x, y) == net.evaluate(x, y)
    cs.onnx.export(net, x[:2], tmp_path / "net.onnx")
    assert_allclose(cs.onnx.load(tmp_path / "net.onnx").predict(x), net.predict(x), 0, 1e-4)


def test_a_module_list_is_a_list():
    a, b, c = (layer.Linear(1, n, bias=False) for n in (1, 2, 3))
    blocks = layer.ModuleList([a])
    blocks.append(c), blocks.insert(1, b)
    assert (list(blocks), blocks[-1], list(blocks[1:]), b in blocks) == ([a, b, c], c, [b, c], True)
    del blocks[0]
    shapes = [(name, p.shape) for name, p in copy.deepcopy(blocks).named_parameters()]
    assert shapes == [("0.weight", (2, 1)), ("1.weight", (3, 1))]
    with pytest.raises(TypeError, match="expected a layer"):
        blocks.append(print)
    assert list(blocks) == [b, c]


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_model_trains_what_is_added_to_its_collections(use_graph):
    class Heads(cs.Model):
        def __init__(self):
            super().__init__()
            self.heads = layer.ModuleDict({"a": layer.ModuleList([layer.Linear(2, 1)])})

        def forward(self, x):
            return sum(part(x) for parts in self.heads.values() for part in parts)

    net, x = Heads().compile(opt.SGD(lr=0.1), loss.MSE()), np.ones((2, 2), np.float32)
    net.use_graph = use_graph
    for place in ("a", "b"):
        net.fit(x, x[:, :1], epochs=2, verbose=False)
        net.heads.setdefault(place, layer.ModuleList()).append(new := layer.Linear(2, 1))
        before = new.bias.item()
        net.fit(x, x[:, :1] * 9, verbose=False)
        assert new.bias.item() != before
    assert [name for name in net.state_dict() if "bias" in name][1:] == [
        "heads.a.1.bias",
        "heads.b.0.bias",
    ]
    with pytest.raises(ValueError, match="'train' cannot be the name"):
        net.heads["train"] = layer.ReLU()


def test_the_new_losses_are_their_functions(rng):
    F, scores = cs.functional, tensor.from_numpy(rng.normal(size=(3, 6, 4)))
    logs, others = scores.log_softmax(), scores.flip(0).softmax()
    targets = tensor.from_numpy([[1, 2, -1], [3, 0, 0], [1, 1, 2]])
    for ours, expected in [
        (loss.KLDivergence()(logs, others), F.kl_div(logs, others, reduction="batchmean")),
        (loss.SmoothL1(0.5)(scores, others), F.smooth_l1_loss(scores, others, beta=0.5)),
        (loss.BinaryCrossEntropy()(logs.exp(), others), F.binary_cross_entropy(logs.exp(), others)),
        (loss.CTC()(scores, targets), F.ctc_loss(logs.swapaxes(0, 1), targets, [6] * 3, [2, 1, 3])),
    ]:
        assert ours.item() == pytest.approx(expected.item())
    with pytest.raises(ValueError, match=r"NLL: .* end the model in a LogSoftmax"):
        loss.NLL()(scores[0], tensor.arange(6) % 4)


def test_a_type_checker_knows_what_a_call_returns(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "import cysinga as cs\n"
        "class Net(cs.Model):\n"
        "    def forward(self, x: cs.tensor.Tensor) -> int: return 1\n"
        "x = cs.tensor.ones(1)\n"
        "reveal_type((cs.layer.Linear(1)(x), Net()(x)))\n"
    )
    command = sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"
    found = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert "tuple[cysinga._core.Tensor, int]" in found.stdout.replace("builtins.", "")
