"""A published checkpoint, whose weights are taken one by one to make layers of."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from cysinga import layer
from cysinga._io import tensor_file
from cysinga._model.fileformat import naming
from cysinga._utils import validate
from cysinga.data._paths import listed

_Layer = TypeVar("_Layer", bound=layer.Layer)
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_ACTIVATIONS: dict[str, Callable[[], layer.Layer]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda: layer.GELU("tanh")),
    **dict.fromkeys(("silu", "swish"), layer.SiLU),
    "gelu": layer.GELU,
    "relu": layer.ReLU,
    "tanh": layer.Tanh,
}


class Config(dict[str, Any]):
    """A JSON file of settings. A missing one is an error that names both."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name = name
        found = read_json(folder, name)
        if not isinstance(found, dict | None):
            raise ValueError(f"{name} does not hold a JSON object")
        super().__init__({key: it for key, it in (found or {}).items() if it is not None})

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"{self._name} has no {key!r}")

    def get(self, key: str, default: Any = None) -> Any:
        """If the default is a flag, a float, a str or a dict, the value must be one too."""
        if key not in self:
            return default
        if isinstance(default, bool):
            return validate.flag(self._name, key, self[key])
        if isinstance(default, float):
            return validate.real(self._name, key, self[key])
        for kind, words in (str, "text"), (dict, "a JSON object"):
            if isinstance(default, kind) and not isinstance(self[key], kind):
                raise ValueError(f"{self._name}: {key} must be {words}, not {self[key]!r:.80}")
        return self[key]

    def count(self, key: str, default: int | None = None) -> int:
        return self._whole(key, self[key] if default is None else self.get(key, default))

    def counts(self, key: str, default: Sequence[int] | None = None) -> list[int]:
        values = self[key] if default is None else self.get(key, default)
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"{self._name}: {key} must be a list of numbers, not {values!r:.80}")
        return [self._whole(f"each of {key}", value) for value in values]

    def positive(self, key: str, default: float | None = None) -> float:
        value = self[key] if default is None else self.get(key, default)
        return validate.real(self._name, key, value, low=1e-30)

    def inner(self, *keys: str) -> Self:
        """With the settings of these objects within it on top of its own."""
        found = copy.copy(self)
        for key in keys:
            found.update({name: it for name, it in self.get(key, {}).items() if it is not None})
        return found

    def _whole(self, name: str, value: object) -> int:
        if type(value) is not int or value < 1:
            raise ValueError(f"{self._name}: {name} must be a whole number from 1, not {value!r}")
        return value

    def require(self, **wanted: Any) -> None:
        """Settings that would change the results, and are only built at these values."""
        for key, value in wanted.items():
            if self.get(key, value) != value:
                raise ValueError(f"{self._name}: cysinga does not support {key}={self[key]!r}")


def read_json(folder: Path, name: str) -> Any:
    """None if there is no such file."""
    if not (folder / name).exists():
        return None
    try:
        return json.loads((folder / name).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is cut off, or not JSON ({error})") from None


def activation(name: str) -> layer.Layer:
    if name not in _ACTIVATIONS:
        raise ValueError(f"config.json: cysinga does not support the activation {name!r}")
    return _ACTIVATIONS[name]()


class Checkpoint:
    """Names are within `prefix`, unless they start with a slash. A length of None may be any."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.folder, self.files, self.prefix = folder, files, ""
        self.config = Config(folder, "config.json")
        self._entries: dict[str, tensor_file.StoredTensor] = {}
        self._taken: set[str] = set()
        for name in _weight_files(folder):
            with naming(name):
                entries, _ = files.enter_context(tensor_file.opened(str(folder / name)))
            for key, entry in entries.items():  # the first BERTs have TensorFlow's words
                key = key.replace("LayerNorm.gamma", "LayerNorm.weight")
                key = key.replace("LayerNorm.beta", "LayerNorm.bias")
                if self._entries.setdefault(key, entry) is not entry:
                    raise ValueError(f"{name}: the weight {key} is stored twice")

    def enter(self, prefix: str) -> None:
        """A checkpoint with a head has the backbone under the name of its family."""
        self.prefix = f"{prefix}." if self.has(f"/{prefix}") else ""

    def has(self, name: str) -> bool:
        """Whether there is this weight, or any below it."""
        key = self._key(name)
        return key in self._entries or any(it.startswith(f"{key}.") for it in self._entries)

    def count(self, name: str) -> int:
        """How many numbered parts there are below it, with those that a gap lacks."""
        pattern = re.compile(rf"{re.escape(self._key(name))}\.(\d{{1,9}})\.")
        return max((int(it[1]) + 1 for it in map(pattern.match, self._entries) if it), default=1)

    def shape(self, name: str, *expected: int | None) -> tuple[int, ...]:
        if (key := self._key(name)) not in self._entries:
            raise ValueError(f"the weight {key} is missing")
        shape = self._entries[key].shape
        pairs = zip(expected, shape, strict=False)
        if expected and (len(shape) != len(expected) or any(n not in (None, m) for n, m in pairs)):
            wanted = ", ".join("any" if n is None else str(n) for n in expected)
            raise ValueError(f"the weight {key} has the shape {shape}, and should have ({wanted})")
        return shape

    def take(self, name: str, *expected: int | None) -> NDArray[Any]:
        self.shape(name, *expected)
        self._taken.add(key := self._key(name))
        values = np.asarray(self._entries[key])
        if values.dtype.kind not in "fV":
            raise ValueError(f"the weight {key} is {values.dtype}; quantized ones are not read")
        return values

    def ignore(self, pattern: str) -> None:
        """Weights that nothing is computed from, such as those of a pre-training task's head."""
        self._taken.update(filter(re.compile(pattern).search, self._entries))

    def require_all_taken(self) -> None:
        if left := [name for name in self._entries if name not in self._taken]:
            raise ValueError(
                f"weights are left over, which its family does not have: {listed(left)}"
            )

    def linear(
        self, name: str, inputs: int, outputs: int | None, bias: bool = True
    ) -> layer.Linear:
        """A convolution of 1 x 1 will do."""
        ones = (1,) * (len(self.shape(f"{name}.weight")) - 2)
        weight = self.take(f"{name}.weight", outputs, inputs, *ones).reshape(-1, inputs)
        return dense(weight, self.take(f"{name}.bias", len(weight)) if bias else None)

    def linears(
        self, name: str, inputs: int, outputs: int, count: int, *, is_transposed: bool = False
    ) -> list[layer.Linear]:
        """Several that are stored as one."""
        shape = (count * outputs, inputs)[:: -1 if is_transposed else 1]
        weight, bias = (
            self.take(f"{name}.weight", *shape),
            self.take(f"{name}.bias", count * outputs),
        )
        weights = np.split(weight.T if is_transposed else weight, count)
        return list(map(dense, weights, np.split(bias, count)))

    def embedding(
        self, name: str, rows: int, width: int, padding: int | None = None
    ) -> layer.Layer:
        weight = self.take(f"{name}.weight", rows, width)
        return filled(layer.Embedding(rows, width, padding), weight=weight)

    def layer_norm(self, name: str, width: int, eps: float) -> layer.Layer:
        state = {it: self.take(f"{name}.{it}", width) for it in ("weight", "bias")}
        return filled(layer.LayerNorm(width, eps=eps), **state)

    def rms_norm(self, name: str, width: int, eps: float) -> layer.Layer:
        weight = self.take(f"{name}.weight", width)
        return filled(layer.RMSNorm(width, eps=eps), weight=weight)

    def batch_norm(self, name: str, width: int, eps: float = 1e-5) -> layer.Layer:
        names = "weight", "bias", "running_mean", "running_var"
        state = {it: self.take(f"{name}.{it}", width) for it in names}
        self._taken.add(self._key(f"{name}.num_batches_tracked"))
        return filled(layer.BatchNorm2d(width, eps=eps), **state)

    def conv(
        self,
        name: str,
        inputs: int | None,
        outputs: int | None = None,
        size: int | None = None,
        *,
        groups: int = 1,
        bias: bool = False,
        **settings: Any,
    ) -> layer.Conv2d:
        """Unless `padding` is given, it keeps the size at a stride of 1."""
        weight = self.take(f"{name}.weight", outputs, inputs and inputs // groups, size, size)
        outputs, inputs, *sizes = weight.shape
        state = {"bias": self.take(f"{name}.bias", outputs)} if bias else {}
        settings.setdefault("padding", [size // 2 for size in sizes])
        made = layer.Conv2d(inputs * groups, outputs, sizes, groups=groups, bias=bias, **settings)
        return filled(made, weight=weight, **state)

    def _key(self, name: str) -> str:
        return name[1:] if name.startswith("/") else self.prefix + name


def filled(made: _Layer, **state: NDArray[Any]) -> _Layer:
    for name, values in state.items():
        getattr(made, name).detach()[...] = values.astype("float32", copy=False)
    return made


def dense(weight: NDArray[Any], bias: NDArray[Any] | None) -> layer.Linear:
    made = layer.Linear(weight.shape[1], len(weight), bias=bias is not None)
    return filled(made, weight=weight, **({} if bias is None else {"bias": bias}))


def _weight_files(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    if index := Config(folder, "model.safetensors.index.json"):
        if not (names := sorted(set(map(str, index.get("weight_map", {}).values())))):
            raise ValueError("its index has no weight_map")
        for name in names:
            if Path(name).name != name or not (folder / name).is_file():
                raise ValueError(f"its index names {name}, which is not in its folder")
        return names
    pickles = [it.name for pattern in _PICKLES for it in folder.glob(pattern)]
    raise ValueError(
        f"it has no model.safetensors. A pickle such as {[*pickles, 'pytorch_model.bin'][0]} can "
        "run code, and is not read; convert it with transformers' save_pretrained"
    )
