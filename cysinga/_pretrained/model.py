"""What every published model has: a backbone that gives features, and perhaps a head on those."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cysinga import functional
from cysinga._engine.observer import running_as
from cysinga._model import History, Model
from cysinga._model.frames import from_frame
from cysinga._model.scores import ScoreKind, checked_kind
from cysinga._utils import validate
from cysinga.data._batches import Batches
from cysinga.data._frames import is_frame
from cysinga.data._samples import Column, Samples, as_batch
from cysinga.data._streams import is_stream, labelled_source
from cysinga.device import Device
from cysinga.layer import Layer, Linear
from cysinga.layer._composed import composed
from cysinga.layer._lora import LoRA, adapted
from cysinga.layer._tree import members
from cysinga.tensor import Tensor


@composed
class Pretrained(Model):
    """What `zoo.pretrained` gives: a `Model` whose methods also take strings or images.

    Attributes:
        backbone: From inputs to features. While it is frozen, `fit` computes each sample's only
            once, in evaluation mode.
        head: From features to outputs. Without one, the outputs are those of `embed`.
    """

    backbone: Any
    head: Any = None
    width: int  # of the features
    normalizes: bool = False
    has_new_head: bool = False
    scores: str | None = None

    def __post_init__(self) -> None:
        if self._adapters():
            self._train_only_adapters()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        features = self.backbone(*inputs, **named)
        return self._as_embedding(features) if self.head is None else self.head(features)

    def fit(self, x: Any, y: Any = None, *, validation: Any = None, **options: Any) -> History:
        x, y = self._labelled("fit", x, y, keeps_features=True)
        if is_frame(validation):
            validation = validation, None
        if (
            isinstance(validation, tuple | list)
            and len(validation) == 2
            and not _are_batches(validation)
        ):
            validation = self._labelled("fit: validation", *validation, keeps_features=True)
        elif validation is not None and not isinstance(validation, float | np.floating):
            validation = self._labelled("fit: validation", validation, None)[0]
        return super().fit(x, y, validation=validation, **options)

    def train_on_batch(self, x: Any, y: Any = None) -> tuple[Tensor, Any]:
        columns = self._labelled("train_on_batch", x, y)
        return super().train_on_batch(
            *Samples("train_on_batch", *columns).whole(self._input_device())
        )

    def evaluate(self, x: Any, y: Any = None, *, batch_size: int = 32) -> dict[str, float]:
        return super().evaluate(*self._labelled("evaluate", x, y), batch_size=batch_size)

    def predict(self, x: Any, *, batch_size: int = 32) -> Any:
        return self._outputs(
            "predict", type(self)._predict_step, self._unlabelled("predict", x), batch_size
        )

    def embed(self, x: Any, *, batch_size: int = 32) -> NDArray[np.float32]:
        """A vector for each text or image, as (samples, features), whatever head the model has.

        It is pooled and normalized as the checkpoint says. Where that of an encoder or a language
        model does not say, it is the mean over the tokens.
        """
        inputs = self._unlabelled("embed", x)
        found: NDArray[np.float32] = self._outputs(
            "embed", type(self)._embed_step, inputs, batch_size
        )
        return found

    def add_lora(self, rank: int = 8, *, alpha: float | None = None) -> Self:
        """Give the backbone's dense layers and convolutions low-rank adapters, in place.

        All is frozen but those, and a head that `num_classes` made. The outputs do not change
        until it is trained. An adapter's result counts ``alpha / rank`` times: by default, twice.
        """
        rank = validate.integer("add_lora", "rank", rank)
        scale = 2.0 if alpha is None else validate.real("add_lora", "alpha", alpha) / rank
        if self._adapters():
            raise ValueError("add_lora: the model has adapters already; call merge_lora first")
        for owner in self.backbone._layers():
            for name, part in list(members(owner)):
                if (adapter := adapted(part, rank, scale)) is not None:
                    setattr(owner, name, adapter)
        return self._train_only_adapters()

    def merge_lora(self) -> Self:
        """Fold the adapters into the weights, in place, and unfreeze the model."""
        if not (adapters := self._adapters()):
            raise ValueError("merge_lora: the model has no adapters; add_lora makes them")
        for owner, name, adapter in adapters:
            setattr(owner, name, adapter.merged())
        return self.unfreeze()

    def _adapters(self) -> list[tuple[Layer, str, LoRA]]:
        owned = ((owner, *it) for owner in self.backbone._layers() for it in members(owner))
        return [(owner, name, part) for owner, name, part in owned if type(part) is LoRA]

    def _train_only_adapters(self) -> Self:
        self.freeze()
        for _, _, adapter in self._adapters():
            adapter.unfreeze().base.freeze()
        for layer in self._unquantized():
            layer.unfreeze()
        return self

    def _unquantized(self) -> list[Layer]:
        return [self.head] if self.has_new_head else []

    def _can_merge(self) -> bool:
        return bool(found := self._adapters()) and all(
            len(it.base.parameters()) for *_, it in found
        )

    def _with_new_head(self, outputs: int) -> Self:
        self.class_names = None
        self.head = Linear(self.width, outputs).to_device(self._input_device()).train(self.training)
        self.has_new_head, self.scores = True, None
        return self

    def _inputs(self, caller: str, x: Any) -> Any:
        """`x` as `Samples` takes it."""
        raise NotImplementedError

    def _unlabelled(self, caller: str, x: Any) -> Any:
        x, _ = from_frame(self, caller, x, labelled=False)
        if _are_batches(x):
            return _converted(
                x, lambda batch: self._inputs(caller, batch[0] if _is_pair(batch) else batch)
            )
        return self._inputs(caller, x)

    def _labelled(self, caller: str, x: Any, y: Any, *, keeps_features: bool = False) -> Any:
        x, y = from_frame(self, caller, x, y, labelled=True)
        if y is None and _are_batches(x):
            return _converted(
                x, lambda it: self._labelled(caller, *it) if _is_pair(it) else it
            ), None
        if y is not None and _kind_of_first(y) is str:
            raise TypeError(
                f"{caller}: the targets must be numbers, not text; number them by "
                "np.unique(labels, return_inverse=True), and assign the names to class_names"
            )
        inputs = self._inputs(caller, x)
        y = list(y) if isinstance(y, tuple) and y and np.isscalar(y[0]) else y
        if keeps_features and y is not None and self._frozen_version() is not None:
            labelled_source(caller, inputs, y)  # which checks that they belong together
            inputs = _Features(self, Samples(caller, inputs))
        return inputs, y

    def _frozen_version(self) -> object:
        """It changes when the backbone does. None unless its features can be kept."""
        tree = self._cached_tree()
        if self.head is None or any(it._hooks for it in (self, *tree.layers)):
            return None
        parts = self.backbone._cached_tree()
        learns = any(hasattr(it, "running_mean") and not it.frozen for it in parts.layers)
        if learns or any(it.requires_grad for it in parts.parameters):
            return None
        return tree, self.preprocessing, sum(it._memory._version for it in parts.tensors)

    def _preprocess_and_call(self, inputs: Any, named: Any) -> Any:
        if "features" in named:
            return self._in_target_units(self.head(named["features"]))
        return super()._preprocess_and_call(inputs, named)

    def _features_step(self, inputs: Any) -> Any:
        if isinstance(inputs, Tensor) and self.preprocessing is not None:
            with running_as(self.preprocessing):
                inputs = self.preprocessing(inputs)
        if isinstance(inputs, Mapping):
            return self.backbone(**inputs)
        return self.backbone(inputs) if isinstance(inputs, Tensor) else self.backbone(*inputs)

    def _embed_step(self, inputs: Any) -> Tensor:
        return self._as_embedding(self._features_step(inputs))

    def _as_embedding(self, features: Tensor) -> Tensor:
        return functional.normalize(features, axis=-1) if self.normalizes else features

    def _score_kind(self) -> ScoreKind | None:
        return super()._score_kind() or checked_kind(self.scores)


class _Features(Column):
    """The backbone's outputs for as long as it stays frozen, and otherwise its inputs."""

    def __init__(self, model: Pretrained, inputs: Samples) -> None:
        self.shape, self._model, self._inputs = (len(inputs),), model, inputs
        self._version: object = None

    def fingerprint(self) -> list[Any]:
        found: list[Any] = self._inputs.fingerprint()[1:]
        return found[0] if len(found) == 1 else found

    def batch(self, rows: NDArray[np.int64], device: Device) -> Any:
        if (version := self._model._frozen_version()) is None:
            return self._inputs._taking(rows).whole(device)[0]
        if version != self._version:
            self._features = self._model._outputs(
                "fit", Pretrained._features_step, self._inputs, 32
            )
            self._version = version
        return {"features": as_batch(self._features[rows], device)}


def _kind_of_first(values: Any) -> type | None:
    is_listed = isinstance(values, list | tuple | np.ndarray) or hasattr(values, "to_list")
    first = next(iter(values), None) if is_listed and getattr(values, "shape", None) != () else None
    return str if isinstance(first, str) else type(first) if first is not None else None


def _is_pair(batch: Any) -> bool:
    """Whether it is inputs and their targets, as opposed to two texts."""
    is_two = isinstance(batch, tuple | list) and len(batch) == 2
    return is_two and not isinstance(batch[0], str) and not isinstance(batch[1], str | Mapping)


def _are_batches(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return bool(x) and all(isinstance(it, tuple) and _is_pair(it) for it in (x[0], x[-1]))
    return is_stream(x)


def _converted(batches: Iterable[Any], convert: Any) -> Any:
    if isinstance(batches, Batches):  # it has arrays already
        return batches
    return map(convert, batches) if isinstance(batches, Iterator) else _Mapped(batches, convert)


class _Mapped:
    def __init__(self, batches: Any, convert: Any) -> None:
        self._batches, self._convert = batches, convert

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._batches)

    def __len__(self) -> int:
        return len(self._batches)
