"""Exporting the library's networks: functions, layers and the zoo."""

import json

import numpy as np
import pytest
from exporting import Calling, Exported
from onnx import numpy_helper

import cysinga as cs
from cysinga import functional, layer, tensor, zoo
from cysinga.layer._sequence import SequenceLayer

VOLUMES, IMAGES, SIGNALS, ROWS = (4, 5, 6, 7), (4, 9, 10), (4, 11), (6,)


def noise(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def weights(*shape):
    return tensor.from_numpy(noise(*shape))


def on(sample, name, *arguments, operators=None, **options):
    def function(x):
        return getattr(functional, name)(x, *arguments, **options)

    return pytest.param(function, sample, operators, id=name)


FUNCTIONS = [
    on(IMAGES, "conv2d", weights(6, 2, 3, 2), weights(6), (2, 1), 1, 2, 2, operators=["Conv"]),
    on(IMAGES, "conv2d", weights(3, 4, 2, 4), padding="same", operators=["Conv"]),
    on(SIGNALS, "conv1d", weights(3, 4, 3), None, 2, "valid", operators=["Conv"]),
    on(IMAGES, "conv_transpose2d", weights(4, 3, 3, 2), weights(6), 2, 1, (1, 0), 2,
       operators=["ConvTranspose"]),
    on(SIGNALS, "conv_transpose1d", weights(4, 3, 2), weights(3), 1, 1, 2, dilation=3),
    on(SIGNALS, "conv_transpose1d", weights(4, 3, 3), stride=3, dilation=2,
       operators=["ConvTranspose"]),
    on(IMAGES, "max_pool2d", 3, 2, 1, operators=["MaxPool"]),
    on(IMAGES, "max_pool2d", 2, 2, 1, True, operators=["MaxPool"]),
    on(SIGNALS, "max_pool1d", 3, ceil_mode=True, operators=["MaxPool"]),
    on(IMAGES, "avg_pool2d", 3, 2, 1, True, operators=["AveragePool"]),
    on(IMAGES, "avg_pool2d", 3, 2, 1, False, True, operators=["AveragePool"]),
    on(IMAGES, "max_pool2d", (2, 3), (4, 3), 0, True, operators=["MaxPool"]),
    on(IMAGES, "avg_pool2d", (2, 3), (5, 3), (1, 0), True, operators=["AveragePool"]),
    on(IMAGES, "avg_pool2d", 4, 3, 1, True, True),
    on(IMAGES, "avg_pool2d", 4, 4, 0, True, True, operators=["AveragePool"]),
    on(SIGNALS, "avg_pool1d", 11, operators=["GlobalAveragePool"]),
    on(IMAGES, "adaptive_avg_pool2d", 1, operators=["GlobalAveragePool"]),
    on(IMAGES, "adaptive_avg_pool2d", (4, 7)),
    on(IMAGES, "adaptive_max_pool2d", (3, 5), operators=["MaxPool"]),
    on(IMAGES, "adaptive_max_pool2d", (4, 7)),
    on(SIGNALS, "adaptive_max_pool1d", 4),
    on(SIGNALS, "adaptive_avg_pool1d", 1, operators=["ReduceMean"]),
    on(IMAGES, "interpolate", scale_factor=(2, 3), operators=["Resize"]),
    on(IMAGES, "interpolate", (5, 17), mode="nearest-exact", operators=["Gather", "Gather"]),
    on(IMAGES, "interpolate", (5, 17), mode="bilinear", operators=["Resize"]),
    on(IMAGES, "interpolate", (1, 20), mode="bilinear", align_corners=True, operators=["Resize"]),
    on(SIGNALS, "interpolate", scale_factor=2, mode="linear", operators=["Resize"]),
    on(IMAGES, "interpolate", scale_factor=1.55, mode="bilinear"),
    on(IMAGES, "lrn", 3, 0.5, 0.75, 2, operators=["LRN"]),
    on(IMAGES, "lrn", 2, 0.5, 0.75),
    on(SIGNALS, "lrn", 3, 0.5, 0.5),
    on(IMAGES, "batch_norm", weights(4), abs(weights(4)), operators=["BatchNormalization"]),
    on(ROWS, "batch_norm", weights(6), abs(weights(6)), weights(6), weights(6), eps=0.1,
       operators=["BatchNormalization"]),
    on(SIGNALS, "batch_norm", None, None, weights(4), training=True),
    on(IMAGES, "layer_norm", (9, 10), weights(9, 10), operators=["LayerNormalization"]),
    on(IMAGES, "rms_norm", (9, 10), weights(9, 10)),
    on(ROWS, "rms_norm", 6, eps=0.1),
    on(IMAGES, "group_norm", 2, weights(4), weights(4) + 1),
    on(IMAGES, "instance_norm", weight=weights(4), operators=["InstanceNormalization"]),
    on(ROWS, "linear", weights(3, 6), weights(3), operators=["Gemm"]),
    on(SIGNALS, "linear", weights(3, 11), weights(3)),
    on(IMAGES, "softmax", 1, operators=["Softmax"]),
    on(IMAGES, "prelu", weights(4), operators=["PRelu"]),
    on(ROWS, "leaky_relu", 0.2, operators=["LeakyRelu"]),
    on(ROWS, "relu6", operators=["Clip"]),
    on(ROWS, "gelu", "tanh"),
    on(ROWS, "dropout", training=False, operators=["Identity"]),
]  # fmt: skip


@pytest.mark.parametrize(("function", "sample", "operators"), FUNCTIONS)
def test_a_function_becomes_the_nodes_that_a_runtime_expects(function, sample, operators, tmp_path):
    exported = Exported(Calling(function), noise(2, *sample), tmp_path)
    assert operators in (None, exported.operators)
    for batch in (1, 7):
        exported.check(noise(batch, *sample))


def causal_attention(x):
    return functional.scaled_dot_product_attention(x, x[:, :3], -x[:, :3], is_causal=True)


def masked_attention(x):
    seen = x[:, :, :4] > 0.5  # some queries see no key
    return functional.scaled_dot_product_attention(x, x, x, seen, is_causal=True, scale=0.1)


@pytest.mark.parametrize("function", [causal_attention, masked_attention])
def test_attention_is_exported_with_its_masks(function, tmp_path):
    Exported(Calling(function), noise(1, 4, 5), tmp_path).check(noise(7, 4, 5))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("RNN", {}), ("RNN", {"nonlinearity": "relu", "bias": False}), ("GRU", {}), ("LSTM", {})],
)
def test_a_recurrent_layer_is_one_node_for_each_direction(kind, options, tmp_path):
    rnn = getattr(layer, kind)(5, 3, num_layers=2, bidirectional=True, batch_first=True, **options)

    def function(x, start, lengths):
        h = start.swapaxes(0, 1)
        return rnn(x), rnn(x, (h, h * 2) if kind == "LSTM" else h, lengths=lengths)

    def inputs(batch):
        return noise(batch, 6, 5), noise(batch, 4, 3), np.arange(4, 4 + batch) % 7

    exported = Exported(Calling(function, rnn=rnn), inputs(2), tmp_path)
    exported.check(inputs(8))
    assert exported.operators.count(kind) == 8
    assert "rnn.weight_hh_l1_reverse" in [x.name for x in exported.proto.graph.initializer]


# What makes each layer that needs arguments, or that does not take images.
LAYERS = {
    **{name: (IMAGES, (3, 2)) for name in ("Conv2d", "ConvTranspose2d", "MaxPool2d", "AvgPool2d")},
    **{name: (SIGNALS, (3, 2)) for name in ("Conv1d", "ConvTranspose1d", "MaxPool1d", "AvgPool1d")},
    **{name: (IMAGES, (4,)) for name in ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "Upsample")},
    **{name: (SIGNALS, (4,)) for name in ("AdaptiveAvgPool1d", "AdaptiveMaxPool1d", "Linear")},
    **{name: (SIGNALS, (3,)) for name in ("RNN", "GRU", "LSTM", "LRN")},
    **{name: (VOLUMES, (3, 2)) for name in ("Conv3d", "ConvTranspose3d", "MaxPool3d", "AvgPool3d")},
    **{name: (VOLUMES, (4,)) for name in ("AdaptiveAvgPool3d", "AdaptiveMaxPool3d")},
    **{name: (ROWS, (3,)) for name in ("GRUCell", "LSTMCell")},
    **{name: ((4, 6, 8), (2,)) for name in ("PixelShuffle", "PixelUnshuffle")},
    "TransformerDecoderLayer": ((5, 6), (6, 2, 8)),
    "GroupNorm": (ROWS, (2,)),
    "Embedding": (ROWS, (9, 4)),
    "Reshape": (IMAGES, ((2, -1),)),
    "Transpose": (SIGNALS, ((0, 2, 1),)),
    "Residual": (ROWS, ([layer.Linear(6)],)),
    "Concatenate": (ROWS, ([layer.Tanh(), layer.Linear(2)],)),
    "MultiheadAttention": ((5, 6), (2,)),
    "TransformerEncoderLayer": ((5, 6), (6, 2, 8)),
}


NOT_CALLED = {"Buffer", "Layer", "ModuleDict", "ModuleList", "Parameter", "from_config"}


@pytest.mark.parametrize("name", sorted({*layer.__all__} - NOT_CALLED))
def test_every_layer_is_exported_and_loads_again(name, tmp_path):
    kind = getattr(layer, name)
    sample, arguments = LAYERS.get(
        name, ({"1d": SIGNALS, "3d": VOLUMES}.get(name[-2:], IMAGES), ())
    )
    model = kind(*arguments, **({"batch_first": True} if issubclass(kind, SequenceLayer) else {}))

    def inputs(batch):
        x = noise(batch, *sample)
        return {
            "MultiheadAttention": (x, x * 2, -x),
            "TransformerDecoderLayer": (x, x[:, :3] * 2),
            "Embedding": (abs(x * 2).astype(int),),
        }.get(name, (x,))

    exported = Exported(model, inputs(1), tmp_path)
    exported.check(inputs(7), 1e-4)
    loaded = cs.onnx.backend.run_model(exported.proto, inputs(7))
    np.testing.assert_allclose(loaded[0], exported(*inputs(7))[0], atol=1e-4)


def with_statistics(model):
    """Running statistics that are not the identity."""
    state = model.state_dict()
    for name in state:
        if name.endswith(("running_mean", "running_var")):
            state[name].uniform(0.5, 1.5)
    return model.load_state_dict(state)


IMAGE_NETS = sorted(set(filter(str.islower, zoo.__all__)) - {"pretrained", "tabular"})


@pytest.mark.parametrize("name", IMAGE_NETS)
def test_a_zoo_model_gives_the_same_at_two_batch_sizes(name, tmp_path):
    model = with_statistics(getattr(zoo, name)(num_classes=10).build((1, 3, 32, 32)))
    exported = Exported(model, noise(1, 3, 32, 32), tmp_path)
    assert set(exported.operators) <= {
        *("Conv", "BatchNormalization", "Relu", "Add", "MaxPool", "AveragePool", "LRN"),
        *("GlobalAveragePool", "GlobalMaxPool", "Reshape", "Gemm", "Mul", "Sub"),
        *(("Erf", "Div", "Slice") if name == "sprintnet" else ()),  # GELU, and the mirror
    }
    for batch in (1, 3):
        exported.check(noise(batch, 3, 32, 32), 1e-4)


def small_net():
    net = cs.FeedForwardNet([
        layer.Conv2d(4, 3), layer.BatchNorm2d(), layer.ReLU(), layer.Dropout(0.5), layer.Flatten(),
        layer.Linear(3, name="head"),
    ])  # fmt: skip
    net.preprocessing = cs.Preprocessing(resize=8, mean=[120, 110, 100], scale=1 / 60)
    net.class_names = ["cat", "dog", "émeu"]
    return net


def test_the_file_takes_raw_pixels_and_keeps_the_names(tmp_path):
    net, pixels = small_net(), np.random.default_rng(0).integers(0, 256, (9, 3, 12, 10), "uint8")
    exported = Exported(net, pixels[:1], tmp_path)
    np.testing.assert_allclose(exported(pixels)[0], net.predict(pixels), atol=1e-5)
    assert net.training

    graph, state = exported.proto.graph, net.state_dict()
    stored = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    for name in state.keys() - {"1.num_batches_tracked"}:
        np.testing.assert_array_equal(stored[name], tensor.to_numpy(state[name]))
    for ends, name, shape in ((graph.input, "input", [3, 12, 10]), (graph.output, "output", [3])):
        lengths = [d.dim_param or d.dim_value for d in ends[0].type.tensor_type.shape.dim]
        assert (ends[0].name, lengths) == (name, ["batch", *shape])
    assert exported.operators == [
        *("Cast", "MatMul", "MatMul", "Sub", "Mul"),
        *("Conv", "BatchNormalization", "Relu", "Reshape", "Gemm"),
    ]
    (entry,) = exported.proto.metadata_props
    assert (entry.key, json.loads(entry.value)["class_names"]) == ("cysinga", net.class_names)


def test_a_round_trip_keeps_the_names_and_trains_only_the_parameters(tmp_path):
    net, pixels = small_net(), abs(noise(5, 3, 12, 10)) * 100
    loaded = cs.onnx.load(Exported(net, pixels, tmp_path).path)
    np.testing.assert_allclose(loaded.predict(pixels), net.predict(pixels), atol=1e-5)
    assert loaded.class_names == net.class_names
    assert dict(loaded.named_parameters()).keys() == dict(net.named_parameters()).keys()

    again = Exported(loaded, pixels[:1], tmp_path)
    np.testing.assert_allclose(again(pixels)[0], net.predict(pixels), atol=1e-5)
    assert {x.name for x in again.proto.graph.initializer} >= loaded.state_dict().keys()


def test_a_loaded_model_keeps_the_names_of_its_inputs_and_outputs(tmp_path):
    first = Exported(
        Calling(lambda b, a: {"gap": a - b}), {"b": noise(2, 3), "a": noise(2, 1)}, tmp_path
    )
    graph = Exported(cs.onnx.load(first.path), (noise(2, 3), noise(2, 1)), tmp_path).proto.graph
    assert [x.name for x in (*graph.input, *graph.output)] == ["b", "a", "gap"]


def test_cropping_and_recolouring_are_included(tmp_path):
    net = cs.FeedForwardNet([layer.Flatten()])
    net.preprocessing = cs.Preprocessing(resize=8, crop=6, channels=1, target_scale=2)
    Exported(net, noise(1, 3, 12, 17), tmp_path).check(noise(4, 3, 12, 17))


def test_a_table_goes_in_with_its_gaps_and_categories(tmp_path):
    (tmp_path / "t.csv").write_text("size,kind,y\n" + "1,a,0.5\n,b,1.5\n4,c,9.25\n3,a,2.5\n" * 5)
    table = cs.data.load_csv(tmp_path / "t.csv", target="y")
    net = cs.FeedForwardNet([layer.Linear(1)])
    net.preprocessing = table.preprocessing
    rows = np.array([[np.nan, 2], [7, -1], [0.5, 0]], "float32")
    exported = Exported(net, rows[:1], tmp_path)
    exported.check(rows)
    assert "kind" in exported.proto.metadata_props[0].value


def test_the_same_model_gives_the_same_bytes(tmp_path):
    net = small_net()
    for name, batch in (("a", 1), ("b", 40)):
        cs.onnx.export(net, noise(batch, 3, 8, 8), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
