"""A loaded model is an ordinary one: it trains, switches modes, replays and saves."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from importing import by_runtime, check, kernels, loaded, model_of, normal

import cysinga as cs
from cysinga import autograd, layer, loss, opt, tensor

IMAGES, LABELS = normal(8, 3, 6, 6), np.arange(8) % 4
CLASSIFIER = """
    centred = Sub (x, pixel_mean)
    c = Conv <pads=[1, 1, 1, 1]> (centred, filters)
    shift = Identity (mean)
    n = BatchNormalization <momentum=0.75> (c, gain, shift, mean, variance)
    squared = Pow (n, two)
    s = Shape (squared)
    batch = Gather (s, first)
    flat_shape = Concat <axis=0> (batch, rest)
    flat = Reshape (squared, flat_shape)
    d = Dropout (flat, ratio)
    m = MatMul (d, training)
    y = Add (m, mask)"""
WEIGHTS = {
    "pixel_mean": normal(3, 1, 1),
    "filters": normal(2, 3, 3, 3),
    "gain": normal(2),
    "mean": normal(2) / 2,
    "variance": np.float32([20, 30]),
    "training": normal(72, 5) / 20,
    "mask": np.float32([[0, 0, 0, 0, -1e9]]),
    "unused": normal(3, 3),
    "two": 2.0,
    "ratio": 0.25,
    "first": [0],
    "rest": [-1],
}


@pytest.fixture(autouse=True)
def _no_eager_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", cs.graph.EagerWarning)
        yield


@pytest.fixture
def model(tmp_path):
    return loaded(model_of(CLASSIFIER, {"x": IMAGES}, WEIGHTS), tmp_path)


def trainable(model, lr=0.01):
    return model.compile(opt.SGD(lr=lr), loss.SoftmaxCrossEntropy())


def test_weights_become_parameters_and_other_constants_do_not(model):
    assert isinstance(model, cs.Model)
    assert model.training is False
    assert (model.input_names, model.output_names) == (("x",), ("y",))
    names = {name for name, _ in model.named_parameters()}
    assert names == {"filters", "gain", "shift", "training_"}
    assert model.state_dict().keys() - names == {"mean", "variance"}


def test_the_bias_of_a_single_output_is_a_parameter(tmp_path):
    body = "m = MatMul (x, w)\n a = Add (b, m)\n s = Mul (a, half)\n y = Add (s, eps)"
    weights = {"w": normal(3, 1), "b": normal(1), "half": np.float32([0.5]), "eps": 1e-5}
    model = loaded(model_of(body, {"x": normal(2, 3)}, weights), tmp_path)
    assert model.state_dict().keys() == {"w", "b"}


def test_masks_are_not_parameters_wherever_they_enter(tmp_path):
    body = """
        m = MatMul (x, w)
        rows = Slice (causal, start, end)
        a = Add (m, rows)
        b = Add (m, banned)
        c = Mul (m, pattern)
        y = Sum (a, b, c, offset)"""
    weights = {"w": normal(3, 3), "offset": normal(3), "start": [0], "end": [1]}
    weights["pattern"] = np.float32([[0, 1, 1]])
    weights["banned"] = np.float32([0, -np.inf, 0])
    weights["causal"] = -1e4 * np.tri(3, dtype="float32")
    model = loaded(model_of(body, {"x": normal(2, 3)}, weights), tmp_path)
    assert dict(model.named_parameters()).keys() == {"w", "offset"}


def test_it_replays_at_any_batch_size_with_no_kernels_for_shapes(model):
    model.use_graph = True
    proto = model_of(CLASSIFIER, {"x": IMAGES}, WEIGHTS)
    for batch in (8, 3, 8):
        x = IMAGES[:batch]
        np.testing.assert_allclose(model.predict(x), by_runtime(proto, {"x": x})[0], 1e-5, 1e-5)
    model.use_graph = None
    names = kernels(lambda: model.predict(IMAGES))
    assert any(name.startswith("conv2d + batch_norm") for name in names)  # only replay folds them
    assert not names & {"take", "offsets"}


def test_replayed_training_gives_the_bits_of_eager_training(model):
    histories = []
    for use_graph, each in [(False, pickle.loads(pickle.dumps(model))), (True, model)]:
        cs.seed(1)
        each.use_graph = use_graph
        histories.append([trainable(each, 0.3).train_on_batch(IMAGES, LABELS)[0].item()])
        histories[-1] += [each.train_on_batch(IMAGES, LABELS)[0].item() for _ in range(30)]
    assert histories[0] == histories[1]
    assert np.mean(histories[0][-5:]) < histories[0][0] / 2


def test_modes_act_on_dropout_and_batch_norm(model):
    x = tensor.from_numpy(IMAGES)
    assert (model(x) == model(x)).all()
    np.testing.assert_array_equal(model.mean, WEIGHTS["mean"])
    model.freeze().train()
    assert (model(x) != model(x)).any()
    np.testing.assert_array_equal(model.mean, WEIGHTS["mean"])
    model.unfreeze()(x)
    (c,) = by_runtime(model_of(CLASSIFIER, {"x": IMAGES}, WEIGHTS, outputs="c"), {"x": IMAGES})
    np.testing.assert_allclose(model.mean, 0.75 * WEIGHTS["mean"] + c.mean((0, 2, 3)) / 4, 1e-5)
    np.testing.assert_array_equal(model.shift.detach(), WEIGHTS["mean"])


def test_statistics_that_the_file_shares_are_kept_apart(tmp_path):
    body = """
        a = BatchNormalization (x, one, zero, zero, one)
        y = BatchNormalization (a, one, zero, zero, one)"""
    weights = {"one": np.ones(3, "float32"), "zero": np.zeros(3, "float32")}
    model = loaded(model_of(body, {"x": IMAGES}, weights), tmp_path).train()
    model(tensor.from_numpy(IMAGES + 5))
    assert len(model.parameters()) == 2
    means = [t.mean().item() for name, t in model.state_dict().items() if name.endswith("mean")]
    assert means == pytest.approx([0.5, 0], abs=0.02)


def test_a_saved_model_needs_neither_its_file_nor_the_onnx_package(model, tmp_path):
    trainable(model).fit(IMAGES, LABELS, verbose=False)
    model.save(tmp_path / "tuned.safetensors")
    (tmp_path / "model.onnx").unlink()
    np.save(tmp_path / "x.npy", IMAGES)
    script = """if True:
        import sys
        sys.modules["onnx"] = None
        import numpy, cysinga
        numpy.save("y.npy", cysinga.load("tuned.safetensors").predict(numpy.load("x.npy")))
        try:
            cysinga.onnx.load("model.onnx")
        except ImportError as error:
            print(error)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert 'pip install "cysinga[onnx]"' in done.stdout, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model.predict(IMAGES), 1e-5, 1e-5)


def test_a_damaged_saved_graph_is_refused(model):
    config = model.to_config()
    for old, new in [('"op":"Conv"', '"op":"Unknown"'), ('"nodes"', '"n"'), ('"two":', '"2":')]:
        with pytest.raises(ValueError, match="its graph is damaged"):
            layer.from_config(config | {"network": config["network"].replace(old, new)})


def test_inputs_by_name_several_outputs_and_outputs_that_own_their_memory(tmp_path):
    inputs = {"a": normal(2, 3), "b": normal(2, 1)}
    body = "y = Sub (a, b)\n z = Identity (a)\n v = Identity (y)"
    model = loaded(model_of(body, inputs, outputs="y, z, v"), tmp_path)
    a, b = map(tensor.from_numpy, inputs.values())
    y, z, v = model(a, b=b)
    z += 1
    v += 1
    np.testing.assert_array_equal(a, inputs["a"])
    np.testing.assert_array_equal(y, inputs["a"] - inputs["b"])
    np.testing.assert_array_equal(model.predict({"b": inputs["b"], "a": inputs["a"]})[0], y)


@pytest.mark.parametrize(
    ("body", "free"),
    [
        ("y = Relu (x)", True),
        ("m = ReduceMean (x, last)\n y = Reshape (m, row)", True),
        ("y = Reshape (x, column)", False),
        ("y = Reshape (x, threes)", True),
        ("t = Transpose <perm=[0, 1]> (x)\n y = Pad (t, sideways)", True),
        ("y = Pad (x, downward)", False),
        ("y = Transpose (x)", False),
        ("n = Cast <to=7> (x)\n y = Gather (sideways, n)", True),
        ("y = ReduceMean (x, first)", False),
        ("y = Softmax <axis=-2> (x)", False),
        ("y = Gather (x, first)", False),
    ],
)
def test_a_fixed_batch_is_free_unless_the_graph_could_depend_on_it(body, free, tmp_path):
    constants = {"row": [1, -1], "column": [-1, 1], "first": [0], "last": [-1]}
    constants |= {"threes": [-1, 3], "sideways": [0, 1, 0, 2], "downward": [0, 0, 1, 0]}
    proto = model_of(body, {"x": normal(1, 3)}, constants)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    model = loaded(proto, tmp_path)
    if free:
        rows = [by_runtime(proto, {"x": row[None]})[0][0] for row in normal(4, 3)]
        np.testing.assert_allclose(model.predict(normal(4, 3)), rows, 1e-5)
    else:
        with pytest.raises(ValueError, match=r"must have shape \(1, 3\), not \(4, 3\).*size=1"):
            model.predict(normal(4, 3))


def test_intermediates_are_freed_at_their_last_use(tmp_path):
    x = normal(256, 1024)
    body = "\n".join(f"t{n + 1} = Tanh (t{n})" for n in range(20))
    model, given = loaded(model_of(body, {"t0": x}, outputs="t20"), tmp_path), tensor.from_numpy(x)
    device = given.device
    with autograd.no_grad():
        device.empty_cache()
        before = sum(device.memory_stats()[key] for key in ("in_use", "cached"))
        model(given)
    assert sum(device.memory_stats()[key] for key in ("in_use", "cached")) - before < 4 * x.nbytes


def test_float16_weights_stay_float16_and_train(tmp_path):
    x, weights = normal(8, 3, dtype="float16"), {"w": normal(3, 4, dtype="float16")}
    model = trainable(loaded(model_of("y = MatMul (x, w)", {"x": x}, weights), tmp_path), 0.1)
    losses = [model.train_on_batch(x, LABELS)[0].item() for _ in range(5)]
    assert losses[-1] < losses[0]
    assert model.w.dtype == model.predict(x).dtype == "float16"


def test_an_exported_model_comes_back_with_its_parameters_and_class_names(tmp_path):
    layers = [
        layer.Conv2d(4, 3),
        layer.BatchNorm2d(),
        layer.ReLU(),
        layer.Flatten(),
        layer.Linear(4),
    ]
    net = cs.FeedForwardNet(layers).build((1, 3, 5, 5))
    net.preprocessing = cs.Preprocessing(resize=5, mean=[1, 2, 3], scale=[0.5, 1, 2])
    net.class_names = list("abcd")
    cs.onnx.export(net, IMAGES, tmp_path / "net.onnx")
    back = cs.onnx.load(tmp_path / "net.onnx")
    assert back.class_names == net.class_names
    assert dict(back.named_parameters()).keys() == dict(net.named_parameters()).keys()
    for each in (net, back):
        trainable(each).train_on_batch(IMAGES, LABELS)
    np.testing.assert_allclose(back.predict(IMAGES), net.predict(IMAGES), 1e-4, 1e-5)


NORM = """
    m = ReduceMean <axes={axes}> (x)
    c = Sub (x, m)
    p = Pow (c, two)
    v = ReduceMean <axes={axes}> (p)
    e = Add (v, eps)
    s = Sqrt (e)
    n = Div (c, s)
    g = Mul (gain, n)
    y = Add (g, gain)"""
GELU = "d = Div (x, {root})\n e = Erf (d)\n a = Add (e, one)\n m = Mul (x, a)\n y = Mul (m, half)"
TANH_GELU = """
    h = Mul (half, x)
    p = Pow (x, three)
    c = Mul (p, cubic)
    a = Add (x, c)
    s = Mul (a, slope)
    t = Tanh (s)
    u = Add (t, one)
    y = Mul (h, u)"""
ATTENTION = """
    k = Transpose <perm=[0, 2, 1]> (x)
    p = MatMul (x, k)
    d = Div (p, root)
    a = Add ({mask}, d)
    s = Softmax <axis={axis}> (a)
    y = MatMul (s, x)"""
FILLED = ATTENTION.format(mask="mask", axis=2).replace(
    "a = Add (mask, d)", "f = Where ({})\n a = Add (f, half)"
)
GUARDED = ATTENTION.format(mask="half", axis=2).replace(
    "y = MatMul (s, x)", "n = IsNaN (s)\n g = Where (n, {}, s)\n y = MatMul (g, x)"
)
NUMBERS = {"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "eps": 0.01, "root": 2**0.5}
NUMBERS |= {"zeros": np.float32([0])}
NUMBERS |= {"four": 4.0, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
NUMBERS |= {"gain": normal(4), "w": normal(4, 4), "wide": normal(3, 1, 1, 5)}
NUMBERS |= {"upper": ~np.tri(5, dtype=bool), "lowest": -3.4028235e38, "low": -2.0}
NUMBERS["mask"] = np.float32([[[0, 0, 0, -3.4028235e38, -np.inf]], [[-3.4028235e38] * 5]])


@pytest.mark.parametrize(
    ("body", "outputs", "kernel", "fused"),
    [
        (NORM.format(axes=[-1]), "y", "layer_norm", True),
        (NORM.format(axes=[1, 2]), "y", "layer_norm", True),
        (NORM.format(axes=[-1]), "y, n", "layer_norm", True),
        (NORM.format(axes=[1]), "y", "layer_norm", False),
        (NORM.format(axes=[-1]), "y, c", "layer_norm", False),
        (NORM.format(axes=[-1]).replace("(c, two)", "(c, four)"), "y", "layer_norm", False),
        (GELU.format(root="root"), "y", "gelu", True),
        (GELU.format(root="two"), "y", "gelu", False),
        (TANH_GELU, "y", "gelu_tanh", True),
        ("s = Sigmoid (x)\n y = Mul (s, x)", "y", "silu", True),
        (ATTENTION.format(mask="mask", axis=2), "y", "attention", True),
        (FILLED.format("upper, lowest, d"), "y", "attention", True),
        (FILLED.format("upper, d, lowest"), "y", "attention", True),
        (GUARDED.format("zeros"), "y", "attention", True),
        (GUARDED.format("half"), "y", "attention", False),
        (FILLED.format("upper, low, d"), "y", "attention", False),
        (ATTENTION.format(mask="one", axis=1), "y", "attention", False),
        (ATTENTION.format(mask="wide", axis=-1), "y", "attention", False),
        (ATTENTION.format(mask="mask", axis=2), "y, s", "attention", False),
    ],
)  # fmt: skip
def test_spelled_out_operations_are_fused_only_when_that_is_right(body, outputs, kernel, fused):
    inputs = {"x": normal(2, 5, 4)}
    prepared = cs.onnx.backend.prepare(check(body, inputs, NUMBERS, outputs=outputs, opset=13))
    assert (kernel in kernels(lambda: prepared.run(inputs))) == fused


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_a_product_takes_its_bias_and_follows_new_weights(rows, tmp_path):
    x = normal(1, rows, 4)
    proto = model_of("m = MatMul (x, w)\n y = Add (gain, m)", {"x": x}, NUMBERS)
    model = loaded(proto, tmp_path)
    assert "add" not in kernels(lambda: model.predict(x))
    model.load_state_dict({"w": NUMBERS["w"].T, "gain": NUMBERS["gain"]})
    np.testing.assert_allclose(model.predict(x), x @ NUMBERS["w"].T + NUMBERS["gain"], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("widths", "fill", "fused"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 0], 0.0, True),
        ([0, 0, 3, 0, 0, 0, 0, 4], 0.0, True),
        ([0, 0, 0, 1, 0, 0, 2, 0], 1.0, False),
        ([0, 0, -1, 1, 0, 0, 2, 0], 0.0, False),
        ([0, 0, 0, 1, 0, 0, 2, -1], 0.0, False),
    ],
)
@pytest.mark.parametrize("groups", [1, 3])
def test_a_convolution_takes_over_its_padding(widths, fill, fused, groups, tmp_path):
    body = f"""p = Pad (x, widths, fill)
        y = Conv <strides=[2, 1], pads=[1, 0, 0, 1], group={groups}> (p, w)"""
    weights = {"widths": widths, "fill": fill, "w": normal(3, 3 // groups, 3, 3)}
    model = loaded(check(body, {"x": IMAGES}, weights), tmp_path)
    x = tensor.from_numpy(IMAGES)
    with cs.profile() as profile, autograd.no_grad():
        model(x)
    assert (sum(row["calls"] for row in profile.rows()) == 1) == fused

    x.requires_grad, direction = True, normal(*IMAGES.shape)[::-1].copy()
    y = model(x)
    y.sum().backward()
    change = model.predict(IMAGES + direction).sum() - y.sum().item()  # it is linear
    assert (np.asarray(x.grad) * direction).sum() == pytest.approx(change, 1e-3)


def test_a_gathered_table_trains_by_its_rows(tmp_path):
    ids, table = np.array([[1, -1], [49, -50], [1, 7]]), normal(50, 3)
    proto = model_of("g = Gather (table, ids)\n y = Flatten (g)", {"ids": ids}, {"table": table})
    model = loaded(proto, tmp_path).compile(opt.SGD(lr=0), loss.MSE())
    target = np.zeros((3, 6), "float32")
    assert "sparse_sgd_update" in kernels(lambda: model.train_on_batch(ids, target))
    expected = np.zeros_like(table)
    np.add.at(expected, ids, table[ids] / 9)
    np.testing.assert_allclose(model.parameters()[0].grad, expected, 1e-6)
    with pytest.raises(IndexError, match="-51"):
        model.train_on_batch(ids - 1, target)


def test_an_input_may_be_named_self(tmp_path):
    model = loaded(model_of("y = Neg (self)", {"self": IMAGES}), tmp_path)
    np.testing.assert_array_equal(model.predict({"self": IMAGES}), -IMAGES)
