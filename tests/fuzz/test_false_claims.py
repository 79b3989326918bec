"""A header that claims more than its file holds is refused, without allocating that much.

The plainest claims of IDX, NumPy and pickle files are in tests/data.
"""

import gzip
import io
import json
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from checkpoints import edit_config, from_timm, from_transformers, write_json
from formats import npy, redescribe, safetensors, tar_header, tarred, zipped
from fuzzing import guarded, little_memory
from PIL import Image

import cysinga as cs
from cysinga import data, device, layer, zoo

CLAIM = 2**29
X = np.zeros(8, np.uint8)


def refused(path, content, message, read=data.load):
    path.write_bytes(content)
    with little_memory(), pytest.raises(ValueError, match=f"(?s){path.name}.*{message}"):
        read(path)


@pytest.mark.parametrize("length", [90_000_000, CLAIM, 2**64 - 1])
def test_the_length_of_a_model_files_header(length, tmp_path):
    refused(tmp_path / "a.safetensors", struct.pack("<Q", length) + b"{}", "cut off", cs.load)


@pytest.mark.parametrize("end", [8, CLAIM])
def test_a_tensor_of_a_model_file(end, tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [CLAIM], "data_offsets": [0, end]}})
    refused(tmp_path / "a.safetensors", safetensors(header, bytes(8)), "cut off", cs.load)


@pytest.mark.parametrize(
    "claims",
    [
        {"type": "Linear", "in_features": 2**14, "out_features": 2**14},
        {"type": "Embedding", "num_embeddings": 2**28, "embedding_dim": 1},
        {"type": "LSTM", "input_size": 1, "hidden_size": 1, "num_layers": 2**40},
        {"type": "QuantizedLinear", "in_features": 2**15, "out_features": 2**15, "has_bias": False},
        {"type": "EnsembleLinear", "members": 2**28, "inputs": 1, "outputs": 1},
        {"type": "ColumnEmbedding", "members": 1, "categories": [2**28], "width": 1, "bins": 1},
        {"type": "ColumnEmbedding", "members": 1, "categories": [0], "width": 1, "bins": 2**28},
        {"type": "LayerScale", "features": 2**28},
    ],
    ids=["dense", "table", "stack", "int8", "members", "categories", "bins", "scale"],
)
def test_an_architecture(claims, tmp_path):
    cs.FeedForwardNet([layer.Linear(1, 1)]).save(path := tmp_path / "a.safetensors")
    redescribe(path, lambda it: it["architecture"].update(layers=[claims]))
    refused(path, path.read_bytes(), "far larger", cs.load)
    device.get_default_device().empty_cache()


def largest_numbers(content):
    """Each whole number in it becomes huge in turn, and is named."""
    for key, value in list(content.items() if isinstance(content, dict) else enumerate(content)):
        if isinstance(value, dict | list):
            yield from largest_numbers(value)
        elif type(value) is int:
            content[key] = 2**31 - 1
            yield key
            content[key] = value


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "gpt2", "qwen3", "resnet", "convnextv2", "vit", "dinov2"]
)
def test_the_sizes_in_a_published_configuration(family, tmp_path):
    from_transformers(tmp_path, family)
    size, refusals = len(zoo.pretrained(tmp_path).state_dict()), 0
    config = json.loads((tmp_path / "config.json").read_bytes())
    for key in largest_numbers(config):
        write_json(tmp_path / "config.json", config)
        with guarded():
            try:
                assert len(zoo.pretrained(tmp_path).state_dict()) == size, key  # it is not a size
            except ValueError:
                refusals += 1
    assert refusals >= 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": {"height": 4097, "width": 32}}, "size is"),
        ({"do_center_crop": True, "crop_size": CLAIM}, "crop_size is"),
        ({"image_processor_type": "ConvNext", "size": 32, "crop_pct": 1e-6}, "crop_pct is"),
    ],
)
def test_the_image_size_of_a_published_model(settings, message, tmp_path):
    from_transformers(tmp_path, "vit")
    write_json(tmp_path / "preprocessor_config.json", settings)
    with guarded(), pytest.raises(ValueError, match=f"{message}.*4,096 pixels"):
        zoo.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"model_args": {"layers": [CLAIM] * 4}}, "layer1.1.conv1.weight is missing"),
        ({"num_classes": CLAIM}, "fc.weight has the shape"),
        ({"pretrained_cfg": {"input_size": [3, CLAIM, 32]}}, "input_size is"),
    ],
)
def test_the_sizes_of_one_of_timms_nets(claim, message, tmp_path):
    from_timm(tmp_path, "resnet18", layers=[1] * 4, channels=[8] * 4)
    edit_config(tmp_path, **claim)
    with guarded(), pytest.raises(ValueError, match=message):
        zoo.pretrained(tmp_path)


def test_the_ids_of_a_vocabulary(tmp_path):
    from_transformers(tmp_path, "bert")
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"]["cat"] = 2**32 - 2
    write_json(tmp_path / "tokenizer.json", tokenizer)
    with guarded(), pytest.raises(ValueError, match="id 4,294,967,294, and the model has 31"):
        zoo.pretrained(tmp_path)


def test_the_image_size_of_a_model_file(tmp_path):
    cs.FeedForwardNet([layer.Linear(1, 1)]).save(path := tmp_path / "a.safetensors")
    redescribe(path, lambda it: it.update(preprocessing={"type": "Preprocessing", "resize": 2**14}))
    refused(path, path.read_bytes(), "over 178,956,970 pixels", cs.load)


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_tensor(external, tmp_path):
    proto = onnx.parser.parse_model(
        '<opset_import: ["" : 18]> test () => (y) <float[2] w = {1, 2}> { y = Relu (w) }'
    )
    weight = proto.graph.initializer[0]
    weight.dims[0] = CLAIM
    if external:
        (tmp_path / "w.bin").write_bytes(bytes(8))
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="w.bin")
    refused(tmp_path / "a.onnx", proto.SerializeToString(), "needs", cs.onnx.load)


def test_the_length_of_an_onnx_field(tmp_path):
    refused(tmp_path / "a.onnx", b"\x3a\x80\x80\x80\x80\x02abc", "cut off", cs.onnx.load)


@pytest.mark.parametrize(
    "content",
    [
        b"\x93NUMPY\2\0" + struct.pack("<I", CLAIM) + b"{}",
        npy(X[:0], descr="S0", shape=(CLAIM,)),
        npy(X, shape=(-2, -4)),
    ],
    ids=["its own length", "items of no size", "negative lengths"],
)
def test_a_numpy_header(content, tmp_path):
    refused(tmp_path / "a.npy", content, "header claims", lambda it: data.load(it, target=it))


def with_first_entry(archive, place, *numbers):
    """With other numbers at this place in its directory."""
    start = archive.rindex(b"PK\1\2", 0, archive.rindex(b"PK\1\2")) + place
    fields = struct.pack(f"<{len(numbers)}I", *numbers)
    return archive[:start] + fields + archive[start + len(fields) :]


def singa(arrays, compression=zipfile.ZIP_STORED):
    members = {"tensor_dict.npz": zipped({"w.npy": arrays}, compression)}
    return zipped(members | {"states_attr.json": '{"w": {"state_type": 0, "shape": [8]}}'})


@pytest.mark.parametrize("claim", [(20, CLAIM, CLAIM), (42, CLAIM)], ids=["size", "place"])
def test_a_zip_entry(claim, tmp_path):
    arrays = zipped({"x.npy": npy(X), "y.npy": npy(X)})
    refused(tmp_path / "a.npz", with_first_entry(arrays, *claim), "claims more")
    states = with_first_entry(singa(npy(X)), *claim)
    refused(tmp_path / "a.zip", states, "claims more", cs.read_singa_states)


def test_an_array_of_singas(tmp_path, monkeypatch):
    path = tmp_path / "a.zip"
    refused(path, singa(npy(X, shape=(CLAIM,))), "header claims", cs.read_singa_states)
    monkeypatch.setattr("cysinga._model.singa_states._ALWAYS_READ", 1000)
    bomb = singa(npy(np.zeros(10**6, np.uint8)), zipfile.ZIP_DEFLATED)
    refused(path, bomb, "would grow", cs.read_singa_states)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("size", [CLAIM, 2**63 - 1, -512])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_tar_entry(kind, size, pack, tmp_path):
    content = tar_header("empty", 0) + tar_header("test.bin", size, kind) + tarred({"x": b"1"})
    refused(tmp_path / "a.tar.gz", pack(content), "damaged or cut off")


def image_claiming(kind, side):
    Image.new("L", (13, 13)).save(file := io.BytesIO(), kind)
    content = file.getvalue()
    if kind == "PNG":
        chunk = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
        return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    if kind == "PPM":
        return content.replace(b"13 13", b"%d %d" % (side, side))
    form = {"JPEG": ">H", "BMP": "<I", "TIFF": "<I", "GIF": "<H"}[kind]
    return content.replace(struct.pack(form, 13), struct.pack(form, side), 2)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "PPM", "GIF"])
def test_an_image(kind, tmp_path):
    """Pillow's memory cannot be traced, but these errors come before it decodes."""
    (folder := tmp_path / "class").mkdir()

    def read(_):
        data.load_images(tmp_path)

    Image.init()
    refused(folder / "a.png", image_claiming(kind, 20_000), "exceeds limit", read)
    if kind != "GIF":  # its frames need not fill it
        refused(folder / "a.png", image_claiming(kind, 8_000), "header claims 8000 x 8000", read)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "1"), ("JPEG", "L"), ("TIFF", "1")])
def test_the_densest_true_images_are_read(kind, mode, tmp_path):
    (tmp_path / "class").mkdir()
    Image.new(mode, (2000, 2000)).save(tmp_path / "class" / "a.png", kind, optimize=True)
    assert not data.load_images(tmp_path, size=4).train[0].any()
