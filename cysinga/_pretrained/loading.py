"""From the name or folder of a published model to a Model."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from cysinga._model.fileformat import naming
from cysinga._pretrained import hub, image_families, preprocessing, text_families
from cysinga._pretrained.checkpoint import Checkpoint, Config
from cysinga._pretrained.language import LanguageModel
from cysinga._pretrained.model import Pretrained
from cysinga._pretrained.text import TextModel
from cysinga._utils import validate

_Reader = Callable[[Checkpoint], Pretrained]

# By the model_type in a config.json of transformers.
_FAMILIES: dict[str, _Reader] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), text_families.bert),
    "distilbert": text_families.distilbert,
    "gpt2": text_families.gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), text_families.llama),
    "resnet": image_families.resnet,
    **dict.fromkeys(("convnext", "convnextv2"), image_families.convnext),
    **dict.fromkeys(("vit", "dinov2"), image_families.vit),
}
_TRAINING_LENGTH = 256  # of a language model's samples, whose scores take much memory


def pretrained(name_or_folder: str | os.PathLike[str], num_classes: int | None = None) -> Any:
    """A published model of text or images, in evaluation mode, with its own preprocessing.

    It is a `Pretrained`, or a `LanguageModel`. It needs the ``hub`` extra, but not PyTorch. Only
    JSON, vocabularies and safetensors are read, and no code from the checkpoint is run.

    Args:
        name_or_folder: A name on the Hugging Face hub, which is downloaded once, or a folder with
            ``config.json`` and ``model.safetensors``.
        num_classes: The outputs of a new head, in place of any that was published.

    Raises:
        ValueError: If the family is unknown, or the files are damaged or do not fit it.
        OSError: If the name is unknown or gated, or the hub cannot be reached.
    """
    name = os.fspath(name_or_folder)
    if num_classes is not None:
        num_classes = validate.integer("pretrained", "num_classes", num_classes)
    folder = hub.folder_of(name, hub.SETTINGS)
    with naming(name):
        read = _reader(Config(folder, "config.json"))
    folder = hub.folder_of(name, hub.SETTINGS + hub.WEIGHTS)
    with naming(name), ExitStack() as files:
        try:
            model = _model(Checkpoint(folder, files), read, num_classes)
        except (KeyError, IndexError, AttributeError, ZeroDivisionError) as error:
            raise ValueError(f"its settings are not those of its family ({error!r})") from error
    return model.eval()


def _reader(config: Config) -> _Reader:
    if not config:
        raise ValueError("it has no config.json, which says what kind of model it is")
    config.require(quantization_config=None)
    if "architecture" in config:
        for pattern, read in image_families.TIMM.items():
            if match := re.fullmatch(pattern, config.get("architecture", "")):
                return partial(read, name=match)  # type: ignore[call-arg]
    elif config.get("model_type", "") in _FAMILIES:
        return _FAMILIES[config["model_type"]]
    raise ValueError(
        f"its family, {config.get('architecture') or config['model_type']}, is not one that "
        f"cysinga has. Those are {', '.join(_FAMILIES)}, and timm's ResNet, EfficientNet, "
        "MobileNet, ConvNeXt and ViT. An ONNX file of another may open with cysinga.onnx.load"
    )


def _model(saved: Checkpoint, read: _Reader, num_classes: int | None) -> Pretrained:
    model, config = read(saved), saved.config
    saved.require_all_taken()
    if isinstance(model, TextModel):
        longest = model.backbone.context
        longest = min(longest, _TRAINING_LENGTH) if isinstance(model, LanguageModel) else longest
        model.preprocessing = preprocessing.tokenizer_of(
            saved.folder, config["model_type"], longest, model.backbone.tokens.num_embeddings
        )
    elif "architecture" in config:
        model.preprocessing = preprocessing.of_timm(
            config.get("pretrained_cfg", config), saved.folder
        )
    else:
        model.preprocessing = preprocessing.of_image_processor(saved.folder, config)
    if num_classes is not None:
        return model._with_new_head(num_classes)
    if model.head is not None and not isinstance(model, LanguageModel):
        outputs = [it for it in model.head._layers() if hasattr(it, "out_features")][
            -1
        ].out_features
        if outputs > 1 and config.get("problem_type") != "regression":
            is_binary = config.get("problem_type") == "multi_label_classification"
            model.scores = "binary_logits" if is_binary else "logits"
            labels: Any = config.get("id2label") or config.get("label_names") or ()
            if len(labels) == outputs:
                is_listed = isinstance(labels, list)
                model.class_names = [
                    str(labels[n if is_listed else str(n)]) for n in range(outputs)
                ]
    return model
