"""Damaged published checkpoints, and model files made from them, work or are refused by name."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import (
    SPECIAL,
    TEMPLATE,
    TEXTS,
    WORDS,
    edit_config,
    from_timm,
    from_transformers,
    write_json,
)
from formats import safetensors, safetensors_parts
from fuzzing import accepts, campaign
from mutations import damaged, damaged_json, damaged_model_file
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import cysinga as cs
from cysinga import data, zoo

PICTURES = [np.arange(3600, dtype=np.uint8).reshape(30, 40, 3)]
CHAT = [{"role": "user", "content": "the cat"}]
JINJA = [
    *(b"{{", b"}}", b"{%", b"%}", b"{% break %}", b"{% include 'x' %}", b"(" * 3000, b"\xff"),
    *(b"{{ %s }}" % it for it in (b"1 / 0", b"1 + ''", b"it.x.y", b"[]|tojson(x=1)", b"'\\ud800'")),
    *(b"{{ %s }}" % it for it in (b"range(10**9)", b"''.__class__.__mro__")),
    b"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
]
PROCESSOR = {
    "do_resize": True, "size": {"shortest_edge": 36}, "do_center_crop": True, "resample": 3,
    "crop_size": {"height": 32, "width": 32}, "crop_pct": 0.9, "do_rescale": False,
    "rescale_factor": 0.01, "do_normalize": True, "image_mean": [100] * 3, "image_std": [50] * 3,
}  # fmt: skip


def sentences(folder):
    from_transformers(folder, "bert")
    (folder / "tokenizer.json").unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(words), "utf-8")
    write_json(folder / "added_tokens.json", {"more": len(words)})
    settings = {"do_lower_case": False, "model_max_length": 30, "truncation_side": "left"}
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "special_tokens_map.json", {"unk_token": {"content": "[UNK]"}})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 8, "do_lower_case": False})
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3": "Normalize"}
    write_json(folder / "modules.json", [{"path": at, "type": it} for at, it in kinds.items()])
    modes = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", modes)
    dense = {"out_features": 2, "bias": False, "activation_function": "torch.nn.Tanh"}
    write_json(folder / "2_Dense/config.json", dense)
    save_file({"linear.weight": np.eye(2, 24)}, folder / "2_Dense/model.safetensors")


def classifier(folder):
    from_transformers(folder, "roberta", "SequenceClassification", num_labels=3)


def chat(folder):
    rope = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
    rope |= {"rope_type": "llama3", "original_max_position_embeddings": 16}
    peer = from_transformers(folder, "llama", "CausalLM")
    (folder / "model.safetensors").unlink()
    peer.save_pretrained(folder, max_shard_size="30KB")
    edit_config(folder, rope_parameters=rope)
    (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8")


def byte_pairs(folder):
    from_transformers(folder, "gpt2", "CausalLM")
    (folder / "tokenizer.json").unlink()
    tokens = [*SPECIAL[:4], *"thecadogb\u0120", "th", "the"]
    write_json(folder / "vocab.json", {token: n for n, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\nt h\nth e\n", "utf-8")
    templates = [{"name": "default", "template": TEMPLATE}]
    settings = {"add_prefix_space": False, "chat_template": templates}
    write_json(folder / "tokenizer_config.json", settings)


def of_images(family, processor):
    def write(folder):
        from_transformers(folder, family, "ImageClassification", num_labels=3)
        settings = PROCESSOR | {"image_processor_type": f"{processor}ImageProcessor"}
        write_json(folder / "preprocessor_config.json", settings)

    return write


WRITERS = {
    "sentences": sentences,
    "classifier": classifier,
    "chat": chat,
    "byte pairs": byte_pairs,
    "resnet": of_images("resnet", "ConvNext"),
    "convnextv2": of_images("convnextv2", "ConvNext"),
    "dinov2": of_images("dinov2", "Bit"),
    "timm resnet": lambda it: from_timm(it, "resnet18", layers=[1] * 4, channels=[8] * 4),
    "timm vit": lambda it: from_timm(
        it, "vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=1, num_heads=2
    ),
}


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    """Tests put back what they change in it."""
    WRITERS[request.param](made := tmp_path_factory.mktemp("checkpoint"))
    return made


def used(net):
    net.use_graph = False
    if isinstance(net, zoo.LanguageModel):
        net.generate(CHAT, 2)
    if isinstance(net, zoo.Pretrained):
        return net.predict(TEXTS if hasattr(net, "_tokenizer") else PICTURES)
    return net.predict(np.array([[0.5, 1, 19000], [np.nan, -1, np.nan]]))


def check(read, path):
    """Sound settings may still not suit each other or the inputs, or pad past the memory."""
    found = []
    if accepts(lambda: found.append(read(path)), path, traced=False):
        try:
            used(*found)
        except (ValueError, MemoryError):
            pass
        except IndexError as error:
            if not str(error).startswith("embedding: id"):
                raise


def settings_files(folder):
    return sorted(it for it in folder.rglob("*.*") if it.suffix != ".safetensors")


def test_settings(folder):
    files = settings_files(folder)
    files += [folder / "config.json"] * (len(files) // 2)

    def case(rng, log):
        log.append((path := rng.choice(files)).name)
        content = path.read_bytes()
        if path.suffix == ".json" and rng.random() < 0.9:
            path.write_text(damaged_json(rng, log, content.decode()), "utf-8")
        else:
            path.write_bytes(damaged(rng, log, content, JINJA if path.suffix == ".jinja" else ()))
        try:
            check(zoo.pretrained, folder)
        finally:
            path.write_bytes(content)

    campaign(40, case)


@pytest.mark.filterwarnings("ignore::cysinga.data.DataWarning")
def test_a_setting_in_quotes_is_refused_or_changes_nothing(folder):
    expected = used(zoo.pretrained(folder))
    for path in (it for it in settings_files(folder) if it.name.endswith("config.json")):
        settings = json.loads(content := path.read_bytes())
        for name in (name for name, it in settings.items() if isinstance(it, bool)):
            write_json(path, settings | {name: json.dumps(settings[name])})
            try:
                assert_array_equal(used(zoo.pretrained(folder)), expected, f"{path.name}: {name}")
            except ValueError as error:
                assert name in str(error)  # noqa: PT017
            finally:
                path.write_bytes(content)


def test_the_shapes_of_weights(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.safetensors"))}

    def case(rng, log):
        text, body = safetensors_parts(files[path := rng.choice(list(files))])
        header = json.loads(text)
        name = rng.choice([name for name in header if name != "__metadata__"])
        shape = header[name]["shape"]
        size = int(np.prod(shape))
        others = [shape[::-1], [size], [size, 1], [1, size], [1, 1, size], [*shape, 1], [1, *shape]]
        header[name]["shape"] = rng.choice([*others, [size, 1, 1, 1], [1, size, 1, 1]])
        log.append(f"{name}: {header[name]}")
        path.write_bytes(safetensors(json.dumps(header), body))
        try:
            check(zoo.pretrained, tmp_path)
        finally:
            path.write_bytes(files[path])

    campaign(8, case)


def fuzz_saved(nets, path, count):
    files = []
    for net in nets:
        net.save(path)
        assert_array_equal(used(cs.load(path)), used(net))
        files.append(path.read_bytes())

    def case(rng, log):
        path.write_bytes(damaged_model_file(rng, log, rng.choice(files)))
        check(cs.load, path)

    campaign(count, case)


@pytest.mark.filterwarnings("ignore::cysinga.data.DataWarning")
def test_saved_with_adapters_or_in_int8(folder, tmp_path):
    nets = zoo.pretrained(folder).add_lora(1), cs.quantize(zoo.pretrained(folder))
    fuzz_saved(nets, tmp_path / "net.safetensors", 15)


def test_a_saved_model_of_a_table(tmp_path):
    rows = [f"{n / 4},{'xy'[n % 2]},2024-01-{n + 1:02},{n * n / 3}" for n in range(9)]
    (tmp_path / "a.csv").write_text("\n".join(["a,b,on,y", *rows]), "utf-8")
    net = zoo.tabular(data.load(tmp_path / "a.csv"), members=2, hidden=[2])
    fuzz_saved([net], tmp_path / "net.safetensors", 100)
