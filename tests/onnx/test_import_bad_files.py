"""Damaged, unsupported and misleading files get a clear error."""

import numpy as np
import onnx
import pytest
from importing import loaded, model_of, normal

import cysinga as cs
from cysinga import tensor

X = {"x": normal(2, 3)}


def dense():
    return model_of("h = Gemm (x, w, b)\n y = Relu (h)", X, {"w": normal(3, 4), "b": normal(4)})


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    body = """
        a = Det (x)
        b = local.Mystery (x)
        c = ScatterND <reduction="median"> (b, i, b)
        d = Cast <to=4> (x)
        e = LSTM <hidden_size=1, clip=2.0, activations=["Relu", "Tanh", "Tanh"]>
            (b, b, b, , , , , b)
        f = SplitToSequence (x)
        g = Bernoulli (x)
        y = Relu (x)"""
    with pytest.raises(ValueError, match=r"model\.onnx: cysinga does not support") as caught:
        loaded(model_of(body, {"x": normal(3, 3)}, {"i": [[0]]}), tmp_path)
    for part in [
        "operator Det",
        "operator local.Mystery",
        "reduction='median' of ScatterND",
        "dtype uint16",
        "clip=2.0 of LSTM",
        "activations=['Relu', 'Tanh', 'Tanh'] of LSTM",
        "input P of LSTM",
        "operator SplitToSequence",
        "(in Bernoulli)",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Add (x, y)\n y = Relu (a)", 18, "cycle: .*Add 'a'"),
        ("y = Add (x, y)", 18, "cycle"),
        ("y = Add (x, z)", 18, "'z' is used, but nothing defines it"),
        ("a = Relu (x)", 18, "'y' is used, but nothing defines it"),
        ("y = Relu (x)\n y = Neg (x)", 18, "'y' is defined twice"),
        ("i = Cast <to=7> (x)\n y = Add (x, i)", 18, "Add node 'y' is invalid.*int64"),
        ("i = Cast <to=7> (x)\n y = Sqrt (i)", 18, "Sqrt node 'y' is invalid.*int64"),
        ("y = MatMul (x, w)", 18, "MatMul node 'y' is invalid"),
        ("y = Relu (x, x)", 18, "it has 2 inputs"),
        ("y = Relu <leak=1> (x)", 18, "leak"),
        ("y = Softmax <axis=1.5> (x)", 18, "axis"),
        ("y = Concat (x, x)", 18, "axis"),
        ("y = If (x)", 18, "lacks else_branch, then_branch"),
        ("y = Add (x, x)", 6, "operator Add of opset 6"),
        ("y = OneHot (x, w, w)", 10, "operator OneHot of opset 10"),
        ("y = Relu (x)", 999, "operator Relu of opset 999"),
    ],
)
def test_invalid_graphs(body, opset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        loaded(model_of(body, X, {"w": normal(4, 4)}, opset=opset), tmp_path)


def test_an_output_of_another_dtype_than_declared(tmp_path):
    with pytest.raises(ValueError, match="'y' is declared as int64, but is float32"):
        loaded(model_of("y = Relu (x)", X, outputs="int64[2, 3] y"), tmp_path)


def test_nodes_out_of_order_are_sorted(tmp_path):
    model = loaded(model_of("y = Neg (a)\n a = Relu (x)", X), tmp_path)
    np.testing.assert_array_equal(model.predict(X["x"]), -np.maximum(X["x"], 0))


def test_functions_that_never_finish_expanding(tmp_path, monkeypatch):
    def function(name, body):
        return (
            f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {name} (x) => (y) {{{body}}}'
        )

    looping = function("F0", "y = local.F1 (x)") + function("F1", "y = local.F0 (x)")
    with pytest.raises(ValueError, match=r"local\.F0 calls itself"):
        loaded(model_of("y = local.F0 (x)", X, functions=looping), tmp_path)
    doubling = [
        function(f"F{n}", f"t = local.F{n + 1} (x) y = local.F{n + 1} (t)") for n in range(40)
    ]
    functions = "\n".join([*doubling, function("F40", "y = Neg (x)")])
    monkeypatch.setattr("cysinga.onnx._reader.MAX_EXPANDED_NODES", 500)
    with pytest.raises(ValueError, match="expand to more than 500 nodes"):
        loaded(model_of("y = local.F0 (x)", X, functions=functions), tmp_path)


def test_a_file_that_is_cut_off_anywhere(tmp_path):
    proto, path = dense(), tmp_path / "cut.onnx"
    del proto.opset_import[1]
    content = proto.SerializeToString()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"cut\.onnx: it is cut off"):
            cs.onnx.load(path)
    with pytest.raises(FileNotFoundError):
        cs.onnx.load(tmp_path / "absent.onnx")


def test_a_changed_byte_gives_a_model_or_a_value_error(tmp_path):
    content, path, refused = dense().SerializeToString(), tmp_path / "changed.onnx", 0
    for place in range(len(content)):
        for byte in (0, content[place] ^ 1, 0xFF):
            path.write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            try:
                cs.onnx.load(path)
            except ValueError:
                refused += 1
    assert refused > len(content)


@pytest.mark.parametrize("dims", [[2**40, 2**20], [3, 5], [-3, -4]])
@pytest.mark.parametrize("raw", [True, False])
def test_a_tensor_that_claims_what_it_does_not_hold(dims, raw, tmp_path):
    proto = dense()
    weight = proto.graph.initializer[0]
    weight.dims[:] = dims
    if not raw:
        weight.ClearField("raw_data")
        weight.float_data.extend([0] * 12)
    with pytest.raises(ValueError, match=r"tensor 'w' .*shape"):
        loaded(proto, tmp_path)


class TestExternalData:
    @pytest.fixture
    def folder(self, tmp_path):
        folder = tmp_path / "model"
        (folder / "parts").mkdir(parents=True)
        for place in (tmp_path, folder / "parts"):
            (place / "w.bin").write_bytes(bytes(8) + normal(3, 4).tobytes())
        return folder

    def pointing(self, location, **entries):
        proto = dense()
        weight = proto.graph.initializer[0]
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ({"location": location, "offset": 8} | entries).items():
            weight.external_data.add(key=key, value=str(value))
        return proto

    def test_inside_the_folder(self, folder):
        np.testing.assert_array_equal(loaded(self.pointing("parts/w.bin"), folder).w, normal(3, 4))

    def test_outside_the_folder(self, folder):
        for location in ["../w.bin", "parts/../../w.bin", folder / "parts/w.bin"]:
            with pytest.raises(ValueError, match="outside the model's folder"):
                loaded(self.pointing(location), folder)

    @pytest.mark.posix
    def test_links_are_followed_within_the_folder(self, folder):
        (folder / "out.bin").symlink_to(folder.parent / "w.bin")
        (folder / "up").symlink_to(folder.parent)
        (folder / "in.bin").symlink_to(folder / "parts" / "w.bin")
        np.testing.assert_array_equal(loaded(self.pointing("in.bin"), folder).w, normal(3, 4))
        for location in ["out.bin", "up/w.bin"]:
            with pytest.raises(ValueError, match="outside the model's folder"):
                loaded(self.pointing(location), folder)

    @pytest.mark.parametrize("entries", [{"offset": 12}, {"offset": -1}, {"length": 44}])
    def test_too_little(self, folder, entries):
        with pytest.raises(ValueError, match="tensor 'w'"):
            loaded(self.pointing("parts/w.bin", **entries), folder)

    def test_missing(self, folder):
        with pytest.raises(FileNotFoundError, match=r"gone\.bin"):
            loaded(self.pointing("gone.bin"), folder)
        with pytest.raises(ValueError, match="give the model's path"):
            cs.onnx.backend.prepare(self.pointing("in.bin"))


def test_inputs_that_do_not_fit(tmp_path):
    inputs = X | {"ids": np.int64([0, 1])}
    model = loaded(model_of("y = Gather <axis=1> (x, ids)", inputs), tmp_path)
    x, ids = map(tensor.from_numpy, inputs.values())
    for arguments, named in [((x,), {}), ((x, ids, x), {}), ((x,), {"x": x}), ((x,), {"id": ids})]:
        with pytest.raises(TypeError, match="the inputs are x, ids"):
            model(*arguments, **named)
    with pytest.raises(TypeError, match="'ids' must be int64, not float32"):
        model(x, x[0])
    with pytest.raises(ValueError, match=r"'x' must have shape \(any, 3\), not \(3, 2\)"):
        model(x.T, ids)
    with pytest.raises(IndexError, match="Gather node 'y': take: 3 is out of bounds"):
        model(x, ids + 2)
