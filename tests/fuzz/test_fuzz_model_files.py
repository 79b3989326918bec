"""Damaged model files, checkpoints and ONNX files are loaded, or refused by name."""

import copy
import json
import traceback

import numpy as np
import onnx
import pytest
from fuzzing import accepts, campaign
from mutations import NUMBERS, damaged, damaged_json, damaged_model_file
from numpy.testing import assert_equal
from replaying import arrays

import cysinga as cs
from cysinga import callback, data, layer, loss, metric, opt, tensor

GRAPHS = [
    """(float[1, 2, 4, 4] x) => (float[1, 3] y)
    <float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, int64[2] s = {1, -1},
     float[2, 3] m = {1, 2, 3, 4, 5, 6}, int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}> {
        q = Pad <mode="constant"> (x, p)
        c = Conv <strides=[1, 1], pads=[0, 0, 0, 0], group=1, kernel_shape=[1, 1]> (q, w, b)
        n = BatchNormalization <epsilon=0.1> (c, b, b, b, b)
        r = Relu (n)
        a = MaxPool <kernel_shape=[6, 6]> (r)
        t = Transpose <perm=[0, 1, 3, 2]> (a)
        f = Reshape (t, s)
        g = Gemm <alpha=2.0> (f, m)
        y = Softmax <axis=1> (g)
    }""",
    """(int64[1, 2] x) => (float[1, ?] y)
    <float[2, 2] e = {1, 2, 3, 4}, int64[1] one = {1}, float[2] b = {1, 2}> {
        v = Gather <axis=0> (e, x)
        n = LayerNormalization <axis=-1> (v, b, b)
        m = MatMul (n, e)
        a = Add (m, b)
        r = ReduceMean <keepdims=0> (a, one)
        c = Concat <axis=1> (r, r)
        y = Flatten <axis=1> (c)
    }""",
    """(float[N, 2] x, bool flag) => (y, z) <int64 trips = {2}, int64[2] s = {1, 2}> {
        k = Constant <value_floats=[1.0, 2.0]> ()
        o = ConstantOfShape <value=float[1] {1}> (s)
        f = local.Twice <slope=0.5> (x)
        i = If (flag) <then_branch=a () => (float[N, 2] t) { t = Mul (f, k) },
                       else_branch=b () => (float[N, 2] u) { u = Add (f, o) }>
        l = Loop (trips, flag, i) <body=c (int64 n, bool go, float[N, 2] v) => (on, w) {
            on = Identity (go)
            w = Mish (v)
        }>
        h = Cast <to=10> (l)
        y, z = Split <axis=1, num_outputs=2> (h)
    }
    <domain: "local", opset_import: ["" : 18]> Twice <slope> (x) => (y) {
        t = LeakyRelu <alpha: float = @slope> (x)
        y = Add (t, t)
    }""",
]


def graph(text):
    header = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]> test '
    return onnx.parser.parse_model(header + text)


def convnet():
    spec = {"initializer": "msra", "lr_mult": 2, "regularizer": opt.L2(0.1)}
    layers = [layer.Conv2d(2, 3, weight_spec=spec, name="stem"), layer.BatchNorm2d()]
    layers += [layer.MaxPool2d(2), layer.Dropout(0.1), layer.Flatten(), layer.Linear(2)]
    net = cs.FeedForwardNet(layers)
    net.preprocessing = cs.Preprocessing(resize=4, crop=4, channels=1, mean=[1.0], scale=0.5)
    net.class_names = ["a", "b"]
    optimizer = opt.SGD(lr=opt.Cosine(0.1, epochs=4), momentum=0.9)
    return net.compile(optimizer, loss.SoftmaxCrossEntropy(), metric.Accuracy())


def models(folder):
    text = cs.FeedForwardNet([layer.Embedding(3, 2), layer.LSTM(2, 2)])
    text.preprocessing = data.Vocabulary(tokens=["a", "b", "c"])
    rows = cs.FeedForwardNet([layer.Linear(3, 2), layer.LayerNorm(2), layer.PReLU()])
    rows.preprocessing = data.Columns(names=["a", "b"], categories=[None, ["x", "y"]], fill=[0, 0])
    block = cs.FeedForwardNet([layer.TransformerEncoderLayer(2, 1, 2)])
    others = [layer.GRU(2, 2, num_layers=2), layer.GroupNorm(1, 2), layer.AdaptiveAvgPool2d(2)]
    others += [layer.ConvTranspose2d(2, 2, 1), layer.MultiheadAttention(2, 1), layer.LRN(3)]
    onnx.save(graph(GRAPHS[0]), folder / "a.onnx")
    imported = cs.onnx.load(folder / "a.onnx")
    return [convnet().build((1, 1, 4, 4)), text, rows, block, cs.FeedForwardNet(others), imported]


def test_load(tmp_path):
    path, files = tmp_path / "net.safetensors", []
    for model in models(tmp_path):
        model.save(path)
        cs.load(path)
        files.append(path.read_bytes())

    def case(rng, log):
        path.write_bytes(damaged_model_file(rng, log, rng.choice(files)))
        accepts(lambda: cs.load(path), path)

    campaign(150, case)


def test_load_into(tmp_path):
    convnet().build((1, 1, 4, 4)).save(path := tmp_path / "net.safetensors")
    content = path.read_bytes()

    def all_of(net):
        weights = arrays(net.state_dict()) if is_built(net) else None
        return weights, net.to_config(), net.class_names, id(net.preprocessing), id(net._objective)

    def is_built(net):
        return all(each._built for each in net._layers())

    def case(rng, log):
        path.write_bytes(damaged_model_file(rng, log, content))
        net = convnet().build((1, 1, 4, 4)) if rng.random() < 0.5 else convnet()
        net.class_names = ["c", "d"]
        before = all_of(net)
        if not accepts(lambda: cs.load(path, into=net), path):
            assert_equal(all_of(net), before)

    campaign(50, case)


def test_resume(tmp_path, monkeypatch):
    path = tmp_path / "run.safetensors"
    x, y = tensor.randn((4, 1, 4, 4)), np.array([0, 1, 0, 1])

    class Drawing(callback.Callback):
        """So that the file has the state of NumPy's generator."""

        def on_epoch_end(self, model, history):
            np.random.random()

    def fit(epochs):
        callbacks = [callback.EarlyStopping("loss"), callback.KeepBest("loss"), Drawing()]
        net = convnet()
        net.use_graph = False
        net.fit(
            x, y, epochs=epochs, callbacks=callbacks, checkpoint=path, resume=True, verbose=False
        )

    def resume():
        try:
            fit(2)
        except (ValueError, TypeError) as error:
            # A layer's setting, or the best epoch's weights, are checked by what uses them.
            callers = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
            if not callers & {"_epoch", "on_fit_end"}:
                raise

    np.random.seed(0)
    fit(1)
    content = path.read_bytes()
    monkeypatch.setattr("cysinga._model.checkpoint.Checkpoint.write", lambda *_: None)

    def case(rng, log):
        path.write_bytes(damaged_model_file(rng, log, content, "checkpoint"))
        accepts(resume, path, traced=False)

    campaign(50, case)


def fields_of(message):
    """Each field that is set, at any depth, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields_of(inner)


def damage_proto(rng, log, proto):
    fields = list(fields_of(proto))
    message, field = rng.choice(fields)
    value, kind = getattr(message, field.name), rng.random()
    log.append(f"{type(message).__name__} {getattr(message, 'name', '')!r}, {field.name}")
    if kind < 0.15 or (field.message_type and not field.is_repeated):
        return message.ClearField(field.name)
    if field.is_repeated and (kind < 0.4 or field.message_type):
        place = rng.randrange(len(value))
        return value.append(value[place]) if rng.random() < 0.5 else value.pop(place)
    if field.type == field.TYPE_STRING:
        peers = [getattr(m, f.name) for m, f in fields if f is field]
        names = [name for peer in peers for name in (peer if field.is_repeated else [peer])]
        new = rng.choice([*names, "", "forward", "_x", "a.b", "LSTM", "Resize", "Slice", "Scan"])
    elif field.type == field.TYPE_BYTES:
        new = rng.choice([b"", b"\xff", b"reflect", value * 2])
    elif field.type == field.TYPE_FLOAT:
        new = rng.choice([0, -1, 1e38, float("nan"), float("inf")])
    elif field.type == field.TYPE_INT64:
        new = rng.choice([*NUMBERS, -2, 4, 7, 13])
    else:
        new = rng.randrange(15)
    log.append(f"= {new!r}")
    if field.is_repeated:
        value[rng.randrange(len(value))] = new
    else:
        setattr(message, field.name, new)


@pytest.mark.parametrize("text", GRAPHS, ids=["images", "tokens", "control"])
def test_onnx(text, tmp_path):
    whole, path = graph(text), tmp_path / "a.onnx"
    notes = {"class_names": ["a"], "parameters": ["b"], "preprocessing": {"type": "Preprocessing"}}
    onnx.save(whole, path)
    cs.onnx.load(path)

    def case(rng, log):
        proto, kind = copy.deepcopy(whole), rng.random()
        if kind < 0.1:
            proto.metadata_props.add(key="cysinga", value=damaged_json(rng, log, json.dumps(notes)))
        for _ in range(rng.randint(1, 2) if kind > 0.2 else 0):
            damage_proto(rng, log, proto)
        content = proto.SerializeToString()
        path.write_bytes(damaged(rng, log, content) if 0.1 <= kind <= 0.2 else content)
        accepts(lambda: cs.onnx.load(path), path)

    campaign(50, case)
