"""A trained model from any kind of file, with what is known of the inputs that it takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cysinga import data, layer, load, onnx, zoo
from cysinga._cli.folder import RunFolder
from cysinga._cli.settings import Settings
from cysinga._model import Model, fileformat
from cysinga._model.scores import BY_CLASS
from cysinga._pretrained.checkpoint import Config
from cysinga._pretrained.hub import is_hub_name
from cysinga.data._images import _implied
from cysinga.data._paths import existing
from cysinga.data._preprocessing import Preprocessing
from cysinga.tensor import Tensor

Shape = tuple[int | None, ...]


class Saved(NamedTuple):
    """A model and its file.

    Attributes:
        expects: The preprocessing to read files by. That of an ONNX model is inside its graph.
        shape: That of one sample, with None for a length that is free or unknown.
    """

    path: Path
    model: Model
    expects: Preprocessing | None
    shape: Shape | None

    @property
    def classifies(self) -> bool:
        objective = self.model._objective
        return bool(self.model.class_names) or isinstance(objective and objective.loss, BY_CLASS)


class _ChannelsLast(Preprocessing):
    def __call__(self, x: Tensor) -> Tensor:
        return x.transpose(0, 2, 3, 1) if x.ndim == 4 and x.shape[1] in (1, 3) else x


def model_file(name: str) -> Path:
    """The file itself, or the model of the run whose folder it is."""
    path = existing(name)
    if not path.is_dir():
        return path
    if not RunFolder(path).model.exists():
        raise FileNotFoundError(f"{name}: it is a folder with no model.safetensors; name the file")
    return RunFolder(path).model


def is_published(name: str) -> bool:
    """Whether it is a name on the hub, or a folder like those there."""
    if not Path(name, "config.json").exists():
        return is_hub_name(name)
    with suppress(ValueError):  # one that is damaged is for the reader to report
        return bool({"model_type", "architecture"} & Config(Path(name), "config.json").keys())
    return True


def open_published(name: str) -> Saved:
    model = zoo.pretrained(name)
    return Saved(Path(name), model, model.preprocessing, _inferred_shape(model))


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def open_model(name: str) -> Saved:
    path = model_file(name)
    if is_onnx(path):
        return _imported(path, onnx.load(path))
    with fileformat.opened(str(path)) as contents:
        if contents.description is None:
            raise ValueError(
                "it holds only weights; make a model of them with cysinga train --weights, or in "
                "Python with cysinga.load(path, into=model)"
            )
        noted = contents.description.get("input_shape")
    model = load(path)
    if isinstance(model, zoo.Pretrained) and model._can_merge():
        model.merge_lora()
    if model._expects is not model.preprocessing:  # it is inside an imported graph
        return _imported(path, model)
    is_shape = isinstance(noted, list) and all(isinstance(n, int) and n > 0 for n in noted)
    shape = tuple(noted) if noted and is_shape else _inferred_shape(model)
    return Saved(path, model, _completed(model.preprocessing, shape), shape)


def for_files(saved: Saved) -> Saved:
    """An ONNX model of images with their channels last, made to take them as they are read."""
    shape = saved.shape or ()
    is_last = len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)
    if not (is_last and is_onnx(saved.path) and saved.model._expects is None):
        return saved
    shape, saved.model.preprocessing = (shape[-1], *shape[:-1]), _ChannelsLast()
    return saved._replace(expects=_completed(None, shape), shape=shape)


def run_settings(path: Path) -> Settings | None:
    """Those of the run that wrote this file, if it is still in its folder."""
    folder = RunFolder(path.parent)
    return folder.read_settings() if path in (folder.model, folder.checkpoint) else None


def _imported(path: Path, model: Any) -> Saved:
    if len(model.input_names) != 1 or len(model.output_names) != 1:
        raise ValueError(
            f"{path}: the commands take models of one input and one output, and this is {model!r}; "
            "use cysinga.onnx.load in Python"
        )
    declared = model._inputs[0].shape
    shape = declared and tuple(n if isinstance(n, int) else None for n in declared[1:])
    return Saved(path, model, _completed(model._expects, shape), shape)


def _inferred_shape(model: Model) -> Shape | None:
    """For a file that `Model.save` wrote."""
    own = model.preprocessing or Preprocessing()
    if isinstance(own, data.Columns):
        return (len(own.names),)
    if isinstance(own, data.Vocabulary) or isinstance(model, zoo.LanguageModel):
        return (None,)
    if isinstance(own, data.Tokenizer):
        return ()
    weighted = next((each for each in model._layers() if hasattr(each, "weight")), None)
    channels = weighted.in_channels if isinstance(weighted, layer.Conv2d) else None
    if channels or own.channels or own.crop or own.resize:
        own = _implied(own)
        return (own.channels or channels, *(own.crop or own.resize or (None, None)))
    first = next((each for each in model._layers() if not isinstance(each, Model)), None)
    return (first.in_features,) if isinstance(first, layer.Linear) else None


def _completed(preprocessing: Preprocessing | None, shape: Shape | None) -> Preprocessing | None:
    """With the size and channels of the model's images, where it does not have its own."""
    own = preprocessing or Preprocessing()
    if shape is None or len(shape) != 3 or type(own) is not Preprocessing:
        return preprocessing
    if own.channels is None and shape[0] in (1, 3):
        own = own.replace(channels=shape[0])
    if not (own.crop or own.resize) and None not in shape[1:]:
        own = own.replace(resize=shape[1:], crop=shape[1:])
    return own
