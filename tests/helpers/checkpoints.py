"""Tiny checkpoints with random weights, as transformers and timm write them."""

import json
import sys
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sat",
    "ran",
    "flew",
    "on",
    "under",
    "mat",
    "roof",
    "quickly",
    "slowly",
    "good",
    "bad",
    ",",
    ".",
    "!",
]
TEXTS = ["the cat sat on the mat .", "dog !", "a bird flew slowly under the roof , quickly", "bad"]
TEMPLATE = (
    "{% for it in messages %}{{ it['role'] }} {{ it['content'] }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant"]
VOCABULARY = 31  # more than the tokenizer has, as is usual

_ENCODER = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
_TEXT = {**_ENCODER, "intermediate_size": 40, "vocab_size": VOCABULARY, "pad_token_id": 0}
_ENDS = {"bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {**_TEXT, **_ENDS, "num_key_value_heads": 1, "max_position_embeddings": 64}
_STAGES = {"hidden_sizes": [8, 16, 16, 24], "depths": [1, 2, 1, 1]}
SIZES = {
    "bert": {**_TEXT, "max_position_embeddings": 40},
    "roberta": {**_TEXT, "max_position_embeddings": 40},
    "xlm-roberta": {**_TEXT, "max_position_embeddings": 40},
    "distilbert": {
        "dim": 24,
        "n_heads": 3,
        "n_layers": 2,
        "hidden_dim": 40,
        "vocab_size": VOCABULARY,
    },
    "gpt2": {
        "n_embd": 24,
        "n_head": 3,
        "n_layer": 2,
        "n_positions": 64,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        **_ENDS,
    },
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 12},
    "resnet": {**_STAGES, "embedding_size": 8},
    "convnext": _STAGES,
    "convnextv2": _STAGES,
    "vit": {**_ENCODER, "intermediate_size": 40, "image_size": 32, "patch_size": 8},
    "dinov2": {**_ENCODER, "image_size": 48, "patch_size": 8},
}


def disturbed(peer, spread=0.1):
    """Fresh weights have biases of 0 and scales of 1, which would hide mistakes."""
    torch = sys.modules["torch"]
    with torch.no_grad():
        for value in peer.parameters():
            value += spread * torch.randn_like(value) * (1 if value.ndim < 3 else 0.2)
        for name, value in peer.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                value += torch.rand_like(value) / 5
    return peer.eval()


def from_transformers(folder, family, task="", **settings):
    """The peer itself. `task` ends the name of its class, as in AutoModelForCausalLM."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES[family] | settings)
    peer = disturbed(getattr(transformers, f"AutoModel{task and 'For'}{task}").from_config(config))
    peer.save_pretrained(folder)
    if "vocab_size" in SIZES[family]:
        write_tokenizer(folder, has_ends=family.endswith(("bert", "berta")))
    else:
        plain = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
        write_json(folder / "preprocessor_config.json", plain)
    return peer


def from_timm(folder, architecture, **changes):
    torch, timm = pytest.importorskip("torch"), imported_timm()
    torch.manual_seed(0)
    peer = disturbed(timm.create_model(architecture, num_classes=5, **changes))
    folder.mkdir(exist_ok=True)
    save_file({k: it.numpy() for k, it in peer.state_dict().items()}, folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": architecture, "num_classes": 5, "model_args": changes}
    write_json(folder / "config.json", {**config, "pretrained_cfg": inputs})
    return peer


def imported_timm():
    """Its models need nothing of torchvision, whose wheel does not suit PyTorch's CPU build."""
    parts = "", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"
    stubs = {f"torchvision{part}": mock.MagicMock() for part in parts}
    stubs["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    absent = stubs.keys() - sys.modules.keys()
    sys.modules |= {name: stubs[name] for name in absent}
    try:
        return pytest.importorskip("timm")
    finally:
        for name in absent:
            del sys.modules[name]


def write_tokenizer(folder, has_ends):
    tokenizers = pytest.importorskip("tokenizers")
    ids = {word: number for number, word in enumerate([*SPECIAL, *WORDS])}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(SPECIAL[:4])
    if has_ends:
        made.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 1))
    made.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": TEMPLATE})


def tokenized(folder, texts):
    """As the peer takes them."""
    made = sys.modules["tokenizers"].Tokenizer.from_file(str(folder / "tokenizer.json"))
    made.enable_padding()
    found, tensor = made.encode_batch(texts), sys.modules["torch"].tensor
    inputs = {"input_ids": "ids", "attention_mask": "attention_mask"}
    inputs |= {} if isinstance(texts[0], str) else {"token_type_ids": "type_ids"}
    return {name: tensor([getattr(it, ours) for it in found]) for name, ours in inputs.items()}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content), "utf-8")


def edit_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | changes)


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")
