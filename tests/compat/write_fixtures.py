"""Save one of everything with the installed cysinga, for later releases to open.

At each release, install it and run ``python -P tests/compat/write_fixtures.py COMMIT``. That needs
the `test` dependency group. A release's folder is never written again.
"""

import contextlib
import inspect
import json
import lzma
import os
import pickle
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import cysinga as cs
from cysinga import callback, data, functional, initializer, layer, loss, metric, opt, tensor, zoo

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE), str(HERE.parent / "helpers")]

import scenarios  # noqa: E402
from ranks import run_ranks  # noqa: E402
from scenarios import labels, numbers, plain  # noqa: E402

ROWS, SIGNALS, IMAGES = numbers(3, 4), numbers(2, 4, 4), numbers(2, 2, 4, 4)
PHOTOS, HOUSES, TEXT = "data/photos", "data/houses.csv", "data/story.txt"
INTERRUPT = 3  # as this epoch ends, so that a checkpoint holds the one before
# What a CudaDevice, and so each tensor on one, is rebuilt by. Pickling one would need a GPU.
GPU_OPENER = b"ccysinga._cuda.device\nopen_device\n."

DENSE = [{"type": "Linear", "out_features": 4}, {"type": "Tanh"}, {"type": "Linear"}]
CONVOLUTIONAL = [
    {"type": "Conv2d", "out_channels": 3, "kernel_size": 3, "bias": False},
    *({"type": name} for name in ("BatchNorm2d", "Tanh", "GlobalAvgPool2d", "Linear")),
]
RECURRENT = [
    {"type": "Embedding", "num_embeddings": 12, "embedding_dim": 3},
    {"type": "LSTM", "hidden_size": 4, "batch_first": True, "returns": "sequence"},
    {"type": "Linear"},
]
CONFIGURED = {
    "layers": DENSE,
    "optimizer": {"type": "RMSProp", "momentum": 0.5},
    "schedule": {"type": "Cosine", "warmup": 1},
    "loss": {"type": "Huber", "delta": 0.5},
}
# Nets from files, since a run of a built-in one would take half a megabyte or more.
RUNS = {
    "images": (CONVOLUTIONAL, PHOTOS, "--augment flip,crop --image-size 6 --patience 3"),
    "classification": (DENSE, HOUSES, "--target size --ignore price --categorical rooms --seed 2"),
    "regression": (CONFIGURED, HOUSES, "--target price --task regression --lr 0.01"),
    "text": (RECURRENT, TEXT, "--validation 0.3"),
}


def write_data():
    random = np.random.RandomState(0)
    for name, colour in {"blue": (40, 40, 200), "red": (200, 40, 40)}.items():
        Path(PHOTOS, name).mkdir(parents=True)
        for number in range(5):
            pixels = random.normal(colour, 40, (6, 6, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(PHOTOS, name, f"{number}.png"))
    rows = ["area,rooms,town,size,price"]
    for number, area in enumerate(random.randint(30, 200, 16)):
        town, size = random.choice(["Ayr", "Köln"]), "small" if area < 100 else "large"
        price = 3 * area + 100 * (town == "Ayr")
        rows.append(f"{'' if number == 5 else area},{1 + number % 3},{town},{size},{price}")
    Path(HOUSES).write_text("\n".join(rows) + "\n", "utf-8")
    words = random.choice(["the", "cat", "sat", "on", "a", "mat", "café"], 200)
    Path(TEXT).write_text(" ".join(words), "utf-8")


def references():
    for name, member in scenarios.public_members():
        if callable(member):
            yield name
        if inspect.isclass(member):
            for method in dir(member):
                if not method.startswith("_") and callable(getattr(member, method, None)):
                    yield f"{name}.{method}"


def tensors():
    for dtype in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64"):
        t = tensor.from_numpy(labels(2, 3).astype(dtype), requires_grad=dtype.startswith("float"))
        if t.requires_grad:
            (t * 3).sum().backward()
        yield dtype, t
    yield "view", tensor.from_numpy(ROWS).T[1:]
    yield "scalar", tensor.full((), 2.5)
    yield "empty", tensor.zeros((0, 3))
    yield "Buffer", layer.Buffer(tensor.from_numpy(ROWS))
    spec = {"initializer": "xavier", "regularizer": opt.L2(0.1), "constraint": opt.ClipNorm(1)}
    yield "Parameter", layer.Parameter(tensor.from_numpy(ROWS), lr_mult=2, decay_mult=0.5, **spec)


def layer_makers():
    """Settings other than the defaults, so that a lost one shows."""
    spec = {"initializer": initializer.Gaussian(0, 0.3), "lr_mult": 2, "regularizer": opt.L2(0.1)}
    recurrent = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.2}
    settings = {
        "AdaptiveAvgPool": ((3,), {}),
        "AdaptiveMaxPool": ((3,), {}),
        "AvgPool": ((3, 2, 1), {"ceil_mode": True, "count_include_pad": True}),
        "BatchNorm": ((), {"eps": 0.01, "momentum": 0.3}),
        "Conv": ((2, 2), {"padding": 1, "stride": 2, "dilation": 2, "groups": 2}),
        "ConvTranspose": ((1, 2), {"stride": 2, "padding": 1, "output_padding": 1}),
        "Dropout": ((0.3,), {}),
        "ELU": ((0.5,), {}),
        "Embedding": ((3, 2, 0), {}),
        "GELU": (("tanh",), {}),
        "GRU": ((2,), {"batch_first": False, "bias": False, "returns": "sequence"}),
        "GroupNorm": ((2,), {"eps": 0.01}),
        "Hardtanh": ((-0.5, 0.7), {}),
        "InstanceNorm": ((), {"affine": True, "eps": 0.01}),
        "LRN": ((3, 0.5, 0.6, 2), {}),
        "LSTM": ((2,), recurrent),
        "LayerNorm": ((), {"eps": 0.01}),
        "LeakyReLU": ((0.2,), {}),
        "Linear": ((2,), {"weight_spec": spec, "name": "head"}),
        "LogSoftmax": ((1,), {}),
        "MaxPool": ((3, 2, 1), {"ceil_mode": True}),
        "MultiheadAttention": ((2,), {"batch_first": True, "add_bias_kv": True, "dropout": 0.2}),
        "PReLU": ((None, 0.1), {}),
        "RNN": ((2,), {"nonlinearity": "relu", "batch_first": True}),
        "Reshape": (((2, -1),), {}),
        "Softmax": ((1,), {}),
        "Softplus": ((2,), {}),
        "TransformerEncoderLayer": ((4, 2, 3, 0.2, "gelu", 0.01, True, True), {}),
        "Transpose": (((0, 2, 1),), {}),
        "Upsample": ((), {"scale_factor": 1.5, "mode": "bilinear", "align_corners": True}),
    }
    containers = {
        "Concatenate": lambda: layer.Concatenate([layer.Linear(2), layer.Tanh()], axis=2),
        "Residual": lambda: layer.Residual(
            [layer.Linear(2)], shortcut=layer.Linear(2), activation=layer.Tanh()
        ),
    }
    inputs = {"Embedding": [labels(2, 3)], "MultiheadAttention": [SIGNALS] * 3}
    for name in layer.__all__:
        made = getattr(layer, name)
        if inspect.isclass(made) and issubclass(made, layer.Layer) and made is not layer.Layer:
            sizes, options = settings.get(name.removesuffix("1d").removesuffix("2d"), ((), {}))
            x = IMAGES if name.endswith(("2d", "LRN", "Upsample")) else SIGNALS
            maker = containers.get(name, lambda m=made, s=sizes, o=options: m(*s, **o))
            yield name, maker, inputs.get(name, [x])


def layers():
    for name, make, inputs in layer_makers():
        yield f"{name}-new", make(), *inputs
        used = make()
        scenarios.use_layer(used, *inputs)
        yield f"{name}-used", used.train(), *inputs
    yield "frozen", layer.BatchNorm1d().build(SIGNALS.shape).freeze(), SIGNALS
    yield "evaluating", layer.Dropout().eval(), SIGNALS


def measures():
    scores, classes, targets = numbers(6, 3), labels(6), numbers(6, 3, seed=1)
    tags, shares = (targets > 0).astype(np.float32), np.abs(scores) / 3
    options = {"weight": [1, 2, 3], "ignore_index": 2, "label_smoothing": 0.1}
    for each, *inputs in [
        (loss.SoftmaxCrossEntropy(**options), scores, classes),
        (loss.CrossEntropy(**options), shares, classes),
        (loss.BinaryCrossEntropyWithLogits(pos_weight=[1, 2, 3]), scores, tags),
        (loss.Huber(0.5), scores, targets),
        (loss.L1(), scores, targets),
        (loss.MSE(), scores, targets),
        (loss.SquaredError(), scores, targets),
        (metric.Accuracy(2, ignore_index=2), scores, classes),
        (metric.BinaryAccuracy(0.5), scores, tags),
        *((made(), scores, targets) for made in (metric.MAE, metric.R2, metric.RMSE)),
    ]:
        scenarios.use_measure(each, *inputs)
        yield type(each).__name__, each, *inputs


def optimizers():
    common = {"lr": 0.05, "weight_decay": 0.1, "constraint": opt.ClipValue(2)}
    for name, make in {
        "SGD": lambda p: opt.SGD(p, momentum=0.9, nesterov=True, **common),
        "AdaGrad": lambda p: opt.AdaGrad(p, eps=0.01, **common),
        "RMSProp": lambda p: opt.RMSProp(p, alpha=0.9, momentum=0.5, centered=True, **common),
        "Adam": lambda p: opt.Adam(p, betas=(0.8, 0.9), amsgrad=True, **common),
        "AdamW": lambda p: opt.AdamW(p, opt.Cosine(0.1, steps=9)),
        "DistOpt": lambda p: opt.DistOpt(opt.Adam(p)),
        "DistOpt-float16": lambda p: opt.DistOpt(opt.SGD(p, 0.1, 0.9), float16=True),
        "DistOpt-top_k": lambda p: opt.DistOpt(opt.SGD(p, 0.1, 0.9), top_k=0.25),
        "DistOpt-threshold": lambda p: opt.DistOpt(opt.SGD(p, 0.1, 0.9), threshold=0.125),
    }.items():
        parameters = [
            layer.Parameter(tensor.from_numpy(numbers(2, 3)), lr_mult=0.5),
            layer.Parameter(tensor.from_numpy(numbers(2))),
        ]
        optimizer = make(parameters)
        scenarios.use_optimizer(optimizer, parameters)
        yield name, optimizer, parameters


def settings():
    cycle = opt.OneCycle(0.2, steps=9, pct_start=0.4, anneal_strategy="linear")
    for each, role in [
        (opt.Step(0.1, 0.5, epochs=1), "lr"),
        (opt.Exponential(0.1, 0.5, steps=4), "lr"),
        (opt.Cosine(0.1, steps=9, final=0.01, warmup=2), "lr"),
        (opt.Piecewise([0.1, 0.05, 0.01], steps=[2, 5]), "lr"),
        (cycle, "lr"),
        (cycle.momentum(0.5, 0.9), "momentum"),
        (opt.L2(0.3), "regularizer"),
        *((made(0.5), "constraint") for made in (opt.ClipNorm, opt.ClipValue, opt.ClipGlobalNorm)),
    ]:
        yield type(each).__name__.lstrip("_"), each, role


def initializers():
    for each in (
        initializer.Constant(2),
        initializer.Gaussian(1, 2),
        initializer.Uniform(2, 3),
        initializer.Xavier(),
        initializer.MSRA(),
    ):
        yield type(each).__name__, each


def callbacks():
    for each in (callback.Callback(), callback.KeepBest(), callback.EarlyStopping(patience=2)):
        scenarios.fit_with(each)
        yield type(each).__name__, each


def datasets():
    yield "arrays", data.Dataset(train=(numbers(6, 2), labels(6)), class_names=["a", "b", "c"])
    yield "images", data.load_images(PHOTOS)
    yield "classification", data.load_csv(HOUSES, "size", ignore=["price"])
    yield "regression", data.load_csv(HOUSES, "price", task="regression").split(0.25)
    yield "characters", data.load_text(TEXT, 8, stride=64)
    yield "words", data.load_text(TEXT, 4, stride=16, unit="word")
    yield "lazy-images", data.load_images(PHOTOS, lazy=True).split(0.2)


def learnt_datasets():
    for name, dataset in datasets():
        yield name, dataset
        assert dataset.preprocessing is not None  # it is kept from now on
        yield f"{name}-learnt", dataset


def preprocessings():
    framing = cs.Preprocessing(resize=5, crop=3, channels=3, mean=[1, 2, 3], scale=0.5)
    yield "framing", framing, numbers(1, 1, 4, 6)
    for name, dataset in datasets():
        x = np.asarray(dataset.train[0][:6])
        yield name, dataset.preprocessing, x[0] if name in ("characters", "words") else x


def batches():
    options = {"scale_crop": 0.5, "pad_crop": 1, "flip": True, "cutout": 2}
    yield "augmented", data.Batches(numbers(5, 1, 4, 4), labels(5), 2, **options)
    yield "lazy", data.Batches(*data.load_images(PHOTOS, lazy=True).train, 8, shuffle=False)


def trained(net, dataset, optimizer, objective, metrics=None):
    x, y = (np.array(part[:8]) for part in dataset.train)
    net.preprocessing, net.class_names = dataset.preprocessing, dataset.class_names
    net.compile(optimizer, objective, metrics)
    net.fit(x, y, epochs=2, batch_size=4, validation=(x, y), verbose=False)
    net.predict(x)
    return net, x, y


def saveable_models():
    found, entropy = dict(datasets()), loss.SoftmaxCrossEntropy()
    net = scenarios.image_net()
    yield "images", *trained(net, found["images"], opt.SGD(lr=0.05, momentum=0.9), entropy)
    net, adam = zoo.mlp(2, hidden=(4,)), opt.AdamW(lr=opt.Cosine(0.01, steps=12))
    yield "classification", *trained(net, found["classification"], adam, entropy)
    net, metrics = zoo.mlp(1, hidden=(4,)), [metric.MAE(), metric.R2()]
    yield "regression", *trained(net, found["regression"], opt.Adam(), loss.Huber(), metrics)
    net = cs.FeedForwardNet([layer.Embedding(12, 3)])
    net.add(layer.GRU(4, batch_first=True, returns="sequence")).add(layer.Linear(12))
    yield "text", *trained(net, found["characters"], opt.SGD(lr=0.1), entropy)
    x, y = numbers(8, 2, 4, 4), labels(8)
    graph = cs.onnx.load("foreign.onnx").compile(opt.SGD(lr=0.05), entropy)
    graph.class_names = ["a", "b", "c"]
    graph.fit(x, y, batch_size=4, verbose=False)
    yield "imported", graph, x, y
    table = found["classification"]
    net, x, y = trained(zoo.mlp(2, hidden=(4,)), table, opt.SGD(), entropy)
    cs.onnx.export(net, x, "table.onnx")
    yield "reimported", cs.onnx.load("table.onnx").compile(opt.SGD(lr=0.05), entropy), x, y


def models():
    yield from saveable_models()
    rows = data.Dataset(train=(numbers(8, 3), numbers(8, 2, seed=1)))
    yield "own", *trained(scenarios.OwnModel(), rows, opt.Adam(), functional.mse_loss)
    distributed = opt.DistOpt(opt.SGD(lr=0.1, momentum=0.9), float16=True, top_k=0.5)
    yield "distributed", *trained(zoo.mlp(2, hidden=(3,)), rows, distributed, loss.MSE())
    yield "unbuilt", zoo.mlp(2, hidden=(3,)).compile(opt.Adam(), loss.MSE()), *rows.train


def predictors():
    """Their weights repeat, so that they compress to almost nothing."""
    x = numbers(1, 3, 32, 32)
    for name in ("alexnet", "convnet", "quicknet", "resnet18"):
        net = getattr(zoo, name)(3).build(x.shape)
        state = {}
        for key, value in net.state_dict().items():
            pattern = numbers(13) / value.size * value.shape[0] if value.ndim > 1 else [0.5, 1]
            state[key] = np.resize(pattern, value.shape).astype(value.dtype)
        yield name, net.load_state_dict(state), x


def training_loops():
    net = cs.FeedForwardNet([layer.Linear(3, 3), layer.Tanh()])
    net.add(next(iter(net)))  # shared weights must stay shared
    optimizer = opt.Adam(net.parameters(), 0.05)
    scenarios.use_training_loop(net, optimizer)
    yield "shared", net, optimizer


PICKLED = {
    "tensor": tensors,
    "device": lambda: [("host", cs.device.get_default_device())],
    "layer": layers,
    "measure": measures,
    "optimizer": optimizers,
    "setting": settings,
    "initializer": initializers,
    "callback": callbacks,
    "preprocessing": preprocessings,
    "dataset": learnt_datasets,
    "batches": batches,
    "history": lambda: [("fit", scenarios.fit_with(callback.Callback())[0])],
    "error": lambda: [("gradient", cs.autograd.GradientError("why"))],
    "model": models,
    "predictor": predictors,
    "training_loop": training_loops,
}


def write_foreign_graph():
    """With no metadata, and with nodes that hold attributes, constants and a subgraph."""
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        net (float[N, 2, 4, 4] x) => (float[N, 3] y) {
            c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, kernel)
            r = Relu(c)
            shape = Constant <value = int64[2] {-1, 8}> ()
            rows = Reshape(r, shape)
            yes = Constant <value = bool {1}> ()
            chosen = If (yes) <
                then_branch = a () => (float[N, 8] t) { t = LeakyRelu <alpha = 0.3> (rows) },
                else_branch = b () => (float[N, 8] e) { e = Neg(rows) }>
            y = Gemm <transB = 1, alpha = 0.5> (chosen, weight, bias)
        }""")
    for name, shape in {"kernel": (2, 2, 3, 3), "weight": (3, 8), "bias": (3,)}.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(numbers(*shape) / 3, name))
    onnx.save(graph, "foreign.onnx")


def a_profile():
    with cs.profile() as profile:
        cs.tensor.ones(3).exp()
    return profile


def write_pickles():
    by_name, refused = {}, []
    for name in references():
        try:
            by_name[name] = pickle.dumps(scenarios.public(name))
        except (pickle.PicklingError, AttributeError, TypeError):
            refused.append(name)
    print("these cannot be pickled:", *refused)
    with zipfile.ZipFile("pickles.zip", "w", zipfile.ZIP_LZMA) as archive:

        def add(name, content):
            assert os.getcwd().encode() not in content, name
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)

        add("references", pickle.dumps(by_name))
        add("gpu", GPU_OPENER)
        add("profile", pickle.dumps(a_profile()))
        expected = {}
        for group, make in PICKLED.items():
            cs.seed(0)
            for name, *arguments in make():
                add(f"{group}/{name}", pickle.dumps(arguments))
                expected[f"{group}/{name}"] = scenarios.use(group, arguments)
    return expected


def write_models():
    expected = {}
    cs.seed(0)
    for name, net, x, y in saveable_models():
        net.save(f"models/{name}.safetensors")
        np.savez(f"models/{name}.npz", x=x, y=y)
        if name not in ("imported", "reimported"):
            cs.onnx.export(net, x, f"models/{name}.onnx")
            imported = cs.onnx.load(f"models/{name}.onnx")
            np.testing.assert_allclose(imported.predict(x), net.predict(x), 1e-4, 1e-5)
            expected[f"{name}.onnx"] = scenarios.use("file", [imported, x, y])
        expected[f"{name}.safetensors"] = scenarios.use("file", [net, x, y])
    return expected


def write_every_layer():
    """Model files name each class and its arguments."""
    net = cs.FeedForwardNet()
    for _, make, inputs in layer_makers():
        net.add(module := make())
        module(*map(tensor.from_numpy, inputs))
    net.save("every-layer.safetensors")
    return scenarios.use("every_layer", [net])


def write_checkpoints():
    expected = {}
    for name, run in scenarios.CHECKPOINTS.items():
        scenarios.train(run, f"checkpoints/{name}.safetensors", interrupt=INTERRUPT)
        with tempfile.TemporaryDirectory() as spare:
            expected[name] = scenarios.train(run, Path(spare, "whole"))
    return expected


def write_checkpoint_of_ranks():
    with tempfile.TemporaryDirectory() as spare:
        for arguments in (("part", 0, INTERRUPT), ("whole", 0, 0)):
            status, output = run_ranks(2, scenarios.__file__, *arguments, folder=spare)
            assert status == 0, output
        shutil.copy(Path(spare, "part"), "checkpoints/two_ranks.safetensors")
        return json.loads(Path(spare, "outcome.json").read_bytes())


def write_runs():
    expected = {}
    for name, (configuration, source, options) in RUNS.items():
        Path("net.json").write_text(json.dumps(configuration))
        line = f"train net.json --data {source} --epochs {scenarios.EPOCHS} --batch-size 4"
        scenarios.command(f"{line} {options} --out whole")
        scenarios.command(f"{line} {options} --out runs/{name}", interrupt=INTERRUPT)
        # Its paths are absolute, and would tie the run to the folder that it was made in.
        settings = Path("runs", name, "run.json")
        settings.write_text(settings.read_text().replace(os.getcwd() + os.sep, ""))
        scenarios.command(f"export runs/{name} --out models/run-{name}.onnx")
        expected[name] = {
            "source": source,
            "answers": scenarios.answers(f"runs/{name}", source),
            "exported": scenarios.answers(f"models/run-{name}.onnx", source),
            "results": scenarios.results("whole"),
        }
        shutil.rmtree("whole")
    return expected


def main(commit):
    if (HERE / commit).exists():
        sys.exit(f"{HERE / commit} holds a release's files already")
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        for name in ("models", "checkpoints"):
            Path(name).mkdir()
        write_data()
        write_foreign_graph()
        expected = {
            "pickles": write_pickles(),
            "models": write_models(),
            "every layer": write_every_layer(),
            "checkpoints": write_checkpoints(),
            "ranks": write_checkpoint_of_ranks(),
            "runs": write_runs(),
        }
        for name in ("foreign.onnx", "table.onnx", "net.json"):
            Path(name).unlink()
        for file in filter(Path.is_file, Path().rglob("*")):
            assert os.getcwd().encode() not in file.read_bytes(), file
        Path("expected.json.xz").write_bytes(lzma.compress(json.dumps(plain(expected)).encode()))
        shutil.copytree(".", HERE / commit)


if __name__ == "__main__":
    main(*sys.argv[1:])
