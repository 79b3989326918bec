"""Which batches a model is traced and verified on, and what goes in the file beside the graph."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from cysinga._core import Tensor, empty, is_float
from cysinga._engine.function import no_grad
from cysinga._engine.observer import unobserved
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga._io.config import NotSaveableError, encode
from cysinga._model import Model, fileformat
from cysinga._ops.exchange import from_numpy, to_numpy
from cysinga._pretrained.text import TextModel
from cysinga.data._samples import _as_array, as_batch
from cysinga.device import get_default_device
from cysinga.layer import Layer, Parameter
from cysinga.layer._tree import walk
from cysinga.onnx._export import arithmetic, images, layout, networks, reductions  # noqa: F401
from cysinga.onnx._export.tracer import Trace, Tracer
from cysinga.onnx._export.values import OPSET, ExportError
from cysinga.onnx._export.verification import Arrays, NoRuntimeError, runtime_for, verify
from cysinga.onnx._export.writer import HINT, Writer
from cysinga.onnx._model import ImportedModel

_TRACED = (3, 4, 5)  # two fix a line, and the third tests it
_LARGE = 288  # traced without computing, to find what a model does only to a large batch
# Axes of length 1 would make traces differ for no good reason. The last size tests the fitting.
_VERIFIED = (1, 2, 7)
# The length of the texts in a batch of each size. It must not follow the size by any simple rule.
_LENGTHS = {1: 12, 2: 3, 3: 7, 4: 11, 5: 9, 6: 14, 7: 2, 8: 10}
_IR_VERSION = 8  # the oldest that has the opset


class _Subject:
    """A model, and inputs for it of any batch size."""

    def __init__(self, model: Layer, example: Any) -> None:
        self.model, self.device = model, model._input_device()
        example = model._example(example) if isinstance(model, Model) else example
        self.takes_any_length = isinstance(model, TextModel)
        self._tree = tree_map(_host_array, example, data=True)
        if isinstance(model, ImportedModel) and not isinstance(self._tree, dict):
            given = self._tree if isinstance(self._tree, tuple) else (self._tree,)
            if len(given) == len(model.input_names):  # else calling it will say what is wrong
                self._tree = dict(zip(model.input_names, given, strict=True))
        self.example: dict[str, NDArray[Any]] = dict(_named("input", self._tree))
        if not self.example:
            raise ValueError("export: the example has no inputs")

    def batch(self, size: int | None) -> Arrays:
        """Rows of the example, or all of it for None."""
        if size is None:
            return self.example
        rows = {name: x[np.arange(size) % len(x)] for name, x in self.example.items()}
        if not self.takes_any_length:
            return rows
        return {name: x.take(range(_LENGTHS[size]), 1, mode="wrap") for name, x in rows.items()}

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = iter(inputs.values())
        tree = tree_map(lambda _: next(given), self._tree, data=True)
        if isinstance(tree, dict):
            result = self.model(**tree)
        else:
            result = self.model(*tree) if isinstance(tree, tuple) else self.model(tree)
        if isinstance(self.model, ImportedModel):
            result = dict(zip(self.model.output_names, tree_leaves(result), strict=True))
        taken = {*inputs, *self.state()}
        outputs = {}
        for name, output in _named("output", result):
            if not isinstance(output, Tensor):
                raise TypeError(
                    "export: forward must return a Tensor, or a tuple or dict of them, "
                    f"not a {type(output).__name__}"
                )
            while name in taken or name in outputs:
                name += "_output"
            outputs[name] = output
        if not outputs:
            raise ValueError("export: forward returns no tensor")
        return outputs

    def results(self, size: int | None) -> Arrays:
        return {name: to_numpy(y) for name, y in self.run(self._tensors(size)).items()}

    def trace(self, size: int | None, *, dry: bool = False) -> Trace:
        inputs = self._blanks(size) if dry and size else self._tensors(size)
        trace = Tracer(self.state(), dry=dry).trace(size or 0, inputs, lambda: self.run(inputs))
        trace.length = _LENGTHS[size] if size and self.takes_any_length else None
        return trace

    def _tensors(self, size: int | None) -> dict[str, Tensor]:
        return {name: from_numpy(x, self.device) for name, x in self.batch(size).items()}

    def _blanks(self, size: int) -> dict[str, Tensor]:
        example = self.example.items()
        return {name: empty((size, *x.shape[1:]), x.dtype, self.device) for name, x in example}

    def state(self) -> dict[str, Tensor]:
        tensors = ((name, x) for name, x in walk(self.model) if isinstance(x, Tensor))
        return {f"{name}_state" if name in self.example else name: x for name, x in tensors}


def serialized(model: Layer, example: Any, fixed_batch: bool) -> bytes:
    subject = _Subject(model, example)
    with model._mode(training=False), no_grad(), unobserved():
        writer = _for_one_size(subject) if fixed_batch else _for_any_size(subject)
        content = _file_content(model, subject.state(), writer.graph(type(model).__name__))
        if reason := _verify(subject, content, (None,) if fixed_batch else _VERIFIED):
            message = f"export: the graph has not been checked against the model, as {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return content


def _verify(subject: _Subject, content: bytes, sizes: tuple[int | None, ...]) -> str:
    """Raises if the graph and the model differ. Returns the reason if they cannot be compared."""
    try:
        runtime = runtime_for(content)
    except NoRuntimeError as error:
        return str(error)
    failures = []
    for size in sizes:
        try:
            expected = subject.results(size)
        except Exception as error:  # the model takes no such batch, so the graph need not
            failures.append(f"the model fails on each batch that was tried ({error})")
        else:
            verify(runtime, size, subject.batch(size), expected)
    return failures[-1] if len(failures) == len(sizes) else ""


def _for_one_size(subject: _Subject) -> Writer:
    subject.results(None)  # settles the layers' sizes, and whatever else is made on first use
    return Writer([subject.trace(None), subject.trace(None)])


def _for_any_size(subject: _Subject) -> Writer:
    shapes = [x.shape for x in subject.example.values()]
    if () in shapes or len({shape[0] for shape in shapes}) > 1 or not shapes[0][0]:
        raise ExportError(
            "each input must have a row for every sample, and at least one, but the example's "
            f"shapes are {', '.join(map(str, shapes))}; {HINT}"
        )
    own = shapes[0][0]
    traces: list[Trace] = []
    for size in _TRACED:
        try:
            if not traces:
                subject.results(size)  # as above
            traces.append(subject.trace(size))
        except ExportError:
            raise
        except Exception as error:
            subject.results(None)  # if this fails too, the batch size is not the cause
            raise ExportError(
                f"the model takes the example's batch of {own}, but not one of {size} ({error}); "
                f"{HINT}"
            ) from error
    if subject.takes_any_length:  # five fix its four terms and test them
        return Writer([*traces, subject.trace(6), subject.trace(8)])
    Writer(traces)  # a model that keeps results is refused here, before it is given any dry ones
    for size in sorted({max(own, *_TRACED), _LARGE} - {*_TRACED}):
        try:
            traces.append(subject.trace(size, dry=True))
        except ExportError:
            raise
        except Exception:
            continue  # the model takes no such batch, or there is no memory for it
        finally:
            subject.device.empty_cache()
    return Writer(traces)


def _file_content(model: Layer, state: Mapping[str, Tensor], graph: onnx.GraphProto) -> bytes:
    proto = onnx.helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="cysinga",
        producer_version=metadata.version("cysinga"),
    )
    description: dict[str, object] = {
        "format_version": fileformat.VERSION,
        "class_names": fileformat.checked_class_names(getattr(model, "class_names", None)),
        "parameters": [name for name, x in state.items() if isinstance(x, Parameter)],
    }
    if isinstance(model, Model) and model.class_names:
        description["scores"] = model._score_kind()
    with contextlib.suppress(NotSaveableError):  # a function of the user's is only in the graph
        description["preprocessing"] = encode(getattr(model, "_expects", None))
    proto.metadata_props.add(key="cysinga", value=json.dumps(description, separators=(",", ":")))
    return bytes(proto.SerializeToString())


def _host_array(value: Any) -> NDArray[Any]:
    array = to_numpy(as_batch(_as_array("export", value), get_default_device()))
    if is_float(array.dtype) and array.size > 1 and (array == array.flat[0]).all():
        # A blank example would hide most differences from the verification.
        array[...] = np.random.default_rng(0).random(array.shape)
    return array


def _named(default: str, tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves, named by their keys, and by their places in tuples."""
    if isinstance(tree, Mapping):
        for key, part in tree.items():
            yield from _named(default, part, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, tuple | list):
        for place, part in enumerate(tree):
            yield from _named(default, part, f"{path or default}_{place}")
    else:
        yield path or default, tree
