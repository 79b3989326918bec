import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import layer, loss, opt, zoo


def test_alexnet_follows_singas_table():
    parameters = zoo.alexnet().parameters()
    weights, biases = parameters[::2], parameters[1::2]
    assert sum(p.size for p in parameters) == 89_578
    assert_allclose([np.asarray(w).std() for w in weights], [1e-4, 0.01, 0.01, 0.01], rtol=0.05)
    assert not any(np.asarray(b).any() for b in biases)
    assert [(w.lr_mult, w.decay_mult) for w in weights] == [(1, 1)] * 3 + [(1, 250)]
    assert [(b.lr_mult, b.decay_mult) for b in biases] == [(2, 1)] * 3 + [(2, 0)]


def test_alexnet_trains_as_in_pytorch(rng):
    torch = pytest.importorskip("torch")
    nn, net = torch.nn, zoo.alexnet()
    lrn, average = nn.LocalResponseNorm(3, 5e-5), nn.AvgPool2d(3, 2, 1, count_include_pad=False)
    peer = nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), lrn),
        *(nn.Conv2d(32, 32, 5, padding=2), nn.ReLU(), average, lrn),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), average, nn.Flatten(), nn.Linear(1024, 10)),
    ).double()
    peer.load_state_dict({k: torch.tensor(np.asarray(t)) for k, t in net.state_dict().items()})
    groups = [
        {"params": [theirs], "lr": 1e-3 * ours.lr_mult, "weight_decay": 0.004 * ours.decay_mult}
        for ours, theirs in zip(net.parameters(), peer.parameters(), strict=True)
    ]
    peer_sgd = torch.optim.SGD(groups, momentum=0.9)
    net.compile(opt.SGD(lr=1e-3, momentum=0.9, weight_decay=0.004), loss.SoftmaxCrossEntropy())
    net.preprocessing = cs.Preprocessing(mean=128)
    for _ in range(3):
        x, y = rng.integers(0, 256, (4, 3, 32, 32), dtype=np.uint8), rng.integers(0, 10, 4)
        peer_sgd.zero_grad()
        nn.functional.cross_entropy(peer(torch.tensor(x - 128.0)), torch.tensor(y)).backward()
        peer_sgd.step()
        net.train_on_batch(x, y)
    for ours, theirs in zip(net.parameters(), peer.parameters(), strict=True):
        expected = theirs.detach().numpy()
        assert_allclose(ours, expected, atol=5e-3 * abs(expected).max())


@pytest.fixture(scope="module")
def resnet():
    cs.seed(0)
    return zoo.resnet18()


def test_resnet18_has_torchvisions_names(resnet):
    shapes = {name: t.shape for name, t in resnet.state_dict().items()}
    assert sum(p.size for p in resnet.parameters()) == 11_689_512
    assert len(shapes) == 122
    assert shapes["conv1.weight"] == (64, 3, 7, 7)
    assert shapes["layer1.1.bn2.num_batches_tracked"] == ()
    assert shapes["layer2.0.downsample.0.weight"] == (128, 64, 1, 1)
    assert shapes["layer4.0.downsample.1.running_var"] == (512,)
    assert shapes["fc.weight"] == (1000, 512)


def test_resnet18_computes_the_published_net(resnet, rng):
    torch = pytest.importorskip("torch")
    ops = torch.nn.functional
    state = {name: torch.tensor(np.asarray(t)) for name, t in resnet.state_dict().items()}

    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = ops.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        entries = ("running_mean", "running_var", "weight", "bias")
        return ops.batch_norm(x, *(state[f"{norm}.{entry}"] for entry in entries))

    images = rng.normal(size=(2, 3, 64, 48)).astype(np.float32)
    x = ops.max_pool2d(unit(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        halves = block in ("layer2.0", "layer3.0", "layer4.0")
        y = unit(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu()
        if halves:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + unit(y, f"{block}.conv2", f"{block}.bn2")).relu()
    expected = ops.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
    assert_allclose(resnet.predict(images), expected, atol=1e-4)


def test_resnet18_with_a_new_classifier_saves_whole(tmp_path, rng):
    net, x = zoo.resnet18(in_channels=1), rng.normal(size=(2, 1, 16, 16))
    net.fc = layer.Linear(3)
    expected = net.predict(x)
    net.save(tmp_path / "net")
    assert_array_equal(cs.load(tmp_path / "net").predict(x), expected)


def test_resnet50_has_torchvisions_names_and_strides():
    net = zoo.resnet50()
    shapes = {name: t.shape for name, t in net.state_dict().items()}
    assert sum(p.size for p in net.parameters()) == 25_557_032
    assert len(shapes) == 320
    assert shapes["layer1.0.downsample.0.weight"] == (256, 64, 1, 1)
    assert shapes["layer3.5.conv3.weight"] == (1024, 256, 1, 1)
    assert shapes["fc.weight"] == (1000, 2048)
    block = net.layer2[0]
    assert [block.conv1.stride, block.conv2.stride] == [(1, 1), (2, 2)]
    assert net.layer1[0].downsample[0].stride == (1, 1)


@pytest.mark.parametrize(
    ("depth", "batch_norm", "last", "published"),
    [(11, False, 18, 132_863_336), (16, True, 40, 138_365_992)],
)
def test_vgg_has_torchvisions_names(depth, batch_norm, last, published):
    net = zoo.vgg(7, depth=depth, batch_norm=batch_norm, image_shape=(3, 20, 40))
    shapes = {name: p.shape for name, p in net.named_parameters()}
    assert shapes[f"features.{last}.weight"] == (512, 512, 3, 3)
    assert [shapes[f"classifier.{n}.weight"] for n in "036"] == [(1024, 1024)] * 2 + [(7, 1024)]
    dense = 25089 * 4096 + 4097 * 4096 + 4097 * 1000  # at 224 x 224, with 1000 classes
    assert sum(p.size for p in net.features.parameters()) == published - dense
    assert net.predict(np.zeros((1, 3, 20, 40))).shape == (1, 7)


def test_convnet_deepens_with_the_image():
    nets = [zoo.convnet(image_shape=(1, side, 300)) for side in (8, 63, 64, 224)]
    assert [sum(isinstance(part, layer.Conv2d) for part in net) for net in nets] == [3, 3, 4, 5]


@pytest.mark.parametrize("name", ["convnet", "mlp", "quicknet", "resnet50"])
def test_nets_take_a_step_and_save_whole(name, tmp_path, rng):
    net, x = getattr(zoo, name)(4), rng.normal(size=(3, 3, 17, 11))
    before = net.predict(x)
    net.compile(opt.SGD(lr=1e-4), loss.SoftmaxCrossEntropy()).train_on_batch(x, np.arange(3))
    net.save(tmp_path / "net")
    assert before.shape == (3, 4)
    assert not np.array_equal(net.predict(x), before)
    assert_array_equal(cs.load(tmp_path / "net").predict(x), net.predict(x))
