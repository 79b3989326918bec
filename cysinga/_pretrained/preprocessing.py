"""Reading how a checkpoint's inputs are prepared: its tokenizer, or its images' size and range."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cysinga._pretrained.checkpoint import Config
from cysinga._utils import validate
from cysinga._utils.extras import imported
from cysinga.data._paths import library_errors, read_text, warn
from cysinga.data._preprocessing import INTERPOLATIONS, Preprocessing
from cysinga.data._tokenizer import Tokenizer

# In the words of the pretrained_cfg in timm's config.json.
_IMAGENET: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "crop_pct": 224 / 256,
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_PROCESSOR = "preprocessor_config.json"
_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LONGEST_SIDE = 4096  # four times that of the largest published models


def of_timm(
    published: Mapping[str, Any], source: object, size: Sequence[int] | None = None
) -> Preprocessing:
    config = _IMAGENET | dict(published)
    is_inside = isinstance(config["crop_pct"], int | float) and 0.01 <= config["crop_pct"] <= 1
    is_centred = is_inside and config.get("crop_mode", "center") == "center"
    is_squashed = config.get("crop_mode") == "squash" and config["crop_pct"] == 1
    if config["interpolation"] not in INTERPOLATIONS or not (is_centred or is_squashed):
        warn(f"{source}: its way of resizing is not known here; the centre is cropped, bilinearly")
        config["interpolation"] = "bilinear"
    channels, *own = config["input_size"]
    height, width = size or _height_and_width("config.json", "input_size", own)
    fraction = config["crop_pct"] if is_inside else 1
    return Preprocessing(
        resize=(math.floor(height / fraction), math.floor(width / fraction)),
        crop=None if is_squashed else (height, width),
        channels=channels,
        interpolation=config["interpolation"],
        mean=255 * np.array(config["mean"], float),
        scale=1 / (255 * np.array(config["std"], float)),
    )


def of_image_processor(folder: Path, model: Config) -> Preprocessing | None:
    """As the processor that transformers has for the family."""
    if not (config := Config(folder, _PROCESSOR)):
        warn(f"{folder}: it has no preprocessor_config.json, so images are taken as they are given")
        return None
    kind = config.get("image_processor_type", config.get("feature_extractor_type", ""))
    kind = kind or {"vit": "ViT", "dinov2": "Bit"}.get(model["model_type"], "ConvNext")
    size, crop = config.get("size", 384 if kind.startswith("ConvNext") else 224), None
    edge = size.get("shortest_edge") if isinstance(size, dict) else None if "ViT" in kind else size
    resizes = config.get("do_resize", True)
    resize = _height_and_width(_PROCESSOR, "size", edge or size) if resizes else None
    if kind.startswith("ConvNext"):
        if resize and resize[0] < 384:
            side = int(resize[0] / config.positive("crop_pct", 224 / 256))
            crop, resize = resize, _height_and_width(_PROCESSOR, "size / crop_pct", side)
    elif config.get("do_center_crop", "ViT" not in kind):
        crop = _height_and_width(_PROCESSOR, "crop_size", config.get("crop_size", 224))
    if (
        config.get("resample", 2) not in _RESAMPLING
        or (crop and not edge)
        or (edge and not crop and "Conv" not in kind)
    ):
        warn(f"{folder}: its way of resizing is not known here, so the nearest is taken")
    unit = config.positive("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    usual = {"image_mean": 0.5, "image_std": 0.5} | config
    mean, std = (
        (usual["image_mean"], usual["image_std"]) if config.get("do_normalize", True) else (0, 1)
    )
    return Preprocessing(
        resize=resize,
        crop=crop,
        crop_rounding="down" if crop else "nearest",
        channels=model.get("num_channels", 3) if model.get("num_channels", 3) in (1, 3) else None,
        interpolation=_RESAMPLING.get(
            config.get("resample", 2 if "ViT" in kind else 3), "bilinear"
        ),
        mean=np.array(mean, float) / unit,
        scale=unit / np.array(std, float),
    )


def _height_and_width(file: str, key: str, size: Any) -> tuple[int, int]:
    if isinstance(size, dict) and size.keys() >= {"height", "width"}:
        size = size["height"], size["width"]
    if max(sides := validate.pair(file, key, size)) > _LONGEST_SIDE:
        raise ValueError(f"{file}: {key} is {size}, and a side may have {_LONGEST_SIDE:,} pixels")
    return sides


def tokenizer_of(folder: Path, family: str, longest: int, rows: int) -> Tokenizer | None:
    """For samples of `longest` tokens and an embedding of `rows`. None if it has no files."""
    config = Config(folder, "tokenizer_config.json")
    tokens = {**Config(folder, "special_tokens_map.json"), **config}
    named = {f"{it}_token": tokens.get(f"{it}_token") for it in _SPECIAL}
    special = {
        key: it["content"] if isinstance(it, dict) else it for key, it in named.items() if it
    }
    if (backend := _backend(folder, family, config, rows)) is None:
        return None
    normalizers = imported("tokenizers.normalizers", "hub")
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and "do_lower_case" in config:
        backend.normalizer.lowercase = config.get("do_lower_case", True)
    sentences = Config(folder, "sentence_bert_config.json")
    if sentences:
        steps = [
            normalizers.Strip(),
            *[normalizers.Lowercase()] * sentences.get("do_lower_case", False),
        ]
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    template = config.get("chat_template")
    if (file := folder / "chat_template.jinja").exists():
        template = read_text(file, "utf-8")
    elif isinstance(template, list):
        template = {it["name"]: it["template"] for it in template}.get("default")
    with library_errors("its tokenizer is damaged"):
        definition = backend.to_str()
    most = sentences.positive("max_seq_length", config.positive("model_max_length", longest))
    return Tokenizer(
        definition=definition,
        max_length=int(min(most, longest)),
        truncation_side=config.get("truncation_side", "right"),
        chat_template=template,
        special_tokens=special,
    )


def _backend(folder: Path, family: str, config: Config, rows: int) -> Any:
    files = [it for it in ("tokenizer.json", "vocab.txt", "vocab.json") if (folder / it).exists()]
    if not files:
        return None
    tokenizers, path = imported("tokenizers", "hub"), str(folder / files[0])
    has_space, lowers = config.get("add_prefix_space", False), config.get("do_lower_case", True)
    damaged = f"{files[0]} is cut off, or is not a tokenizer"
    with library_errors(damaged):
        if files[0] == "tokenizer.json":
            made = tokenizers.Tokenizer.from_str(Path(path).read_text("utf-8-sig"))
        elif files[0] == "vocab.txt":
            made = tokenizers.BertWordPieceTokenizer(
                path,
                lowercase=lowers,
                strip_accents=config.get("strip_accents"),
                handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            )
        else:
            made = tokenizers.ByteLevelBPETokenizer(path, str(folder / "merges.txt"), has_space)
            usual = "<s>", "</s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>"
            made.add_special_tokens([it for it in usual if made.token_to_id(it) is not None])
            if family == "roberta":
                ends = ((it, made.token_to_id(it)) for it in ("</s>", "<s>"))
                made.post_processor = tokenizers.processors.RobertaProcessing(*ends)
        made.no_padding()
        made.no_truncation()
        ids = [*made.get_vocab(with_added_tokens=False).values(), *made.encode("", "").ids]
    # Also because to_str takes memory for every id up to the highest, and aborts without it.
    if (highest := max(ids, default=0)) >= rows:
        raise ValueError(f"{files[0]} has the id {highest:,}, and the model has {rows:,} tokens")
    if files[0] == "tokenizer.json":
        return made
    added = Config(folder, "added_tokens.json")
    tokens = sorted(added, key=lambda token: added.get(token, 0.0))
    with library_errors(damaged):
        backend = tokenizers.Tokenizer.from_str(made.to_str())
        backend.add_tokens(tokens)
    return backend
