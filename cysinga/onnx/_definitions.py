"""scikit-learn's operators and an old one, as functions of the operators that cysinga has.

Each takes the rank of its first input, if that is known, and the node's attributes. It gives the
nodes from the inputs `x` and `i` to the outputs `y` and `z`, or raises a ValueError that says what
is not supported.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto, helper, numpy_helper

_Nodes = Iterator[NodeProto]
_TRANSFORMS = {b"NONE": "Identity", b"SOFTMAX": "Softmax", b"LOGISTIC": "Sigmoid"}


def _node(op: str, inputs: str, output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs.split(), [output], **attributes)


def _constant(name: str, values: Any, dtype: Any = np.float32) -> NodeProto:
    return _node("Constant", "", name, value=numpy_helper.from_array(np.asarray(values, dtype)))


def _floats() -> NodeProto:
    return _node("Cast", "x", "floats", to=TensorProto.FLOAT)


def _image_scaler(_: int | None, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> _Nodes:
    yield from (_constant("scale", scale), _constant("bias", np.reshape(bias, (-1, 1, 1))))
    yield from (_node("Mul", "x scale", "scaled"), _node("Add", "scaled bias", "y"))


def _scaler(_: int | None, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> _Nodes:
    yield from (_floats(), _constant("offset", offset), _constant("scale", scale))
    yield from (_node("Sub", "floats offset", "centred"), _node("Mul", "centred scale", "y"))


def _normalizer(_: int | None, norm: bytes = b"MAX") -> _Nodes:
    reduction = {b"MAX": "ReduceMax", b"L1": "ReduceL1", b"L2": "ReduceL2"}[norm]
    yield from (_floats(), _node(reduction, "floats", "norm", axes=[-1]), _constant("zero", 0))
    yield from (_node("Equal", "norm zero", "is_zero"), _node("Div", "floats norm", "divided"))
    yield _node("Where", "is_zero floats divided", "y")


def _linear_regressor(
    _: int | None,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0,),
    targets: int = 1,
    post_transform: bytes = b"NONE",
    *,
    output: str = "y",
) -> _Nodes:
    yield from (_floats(), _node("Flatten", "floats", "rows", axis=-1))
    yield from (_constant("w", np.reshape(coefficients, (targets, -1))), _constant("b", intercepts))
    yield _node("Gemm", "rows w b", "scores", transB=1)
    yield _node(_TRANSFORMS[post_transform], "scores", output)


def _linear_classifier(
    rank: int | None,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    classlabels_ints: Sequence[int],
    post_transform: bytes = b"NONE",
    multi_class: int = 0,  # it tells how the model was trained
) -> _Nodes:
    if (count := len(intercepts)) != len(classlabels_ints):
        raise ValueError("a number of scores that is not that of the classes")
    yield from _linear_regressor(rank, coefficients, intercepts, count, post_transform, output="z")
    yield _constant("labels", classlabels_ints, np.int64)
    yield _node("ArgMax", "scores", "best", axis=1, keepdims=0)
    yield _node("Gather", "labels best", "y")


def _array_feature_extractor(rank: int | None) -> _Nodes:
    if rank is None:
        raise ValueError("an input of unknown rank")
    yield from (_constant("flat", [-1], np.int64), _node("Reshape", "i flat", "places"))
    yield _node("Gather", "x places", "taken", axis=-1)
    yield _node("Flatten", "taken", "y", axis=0) if rank == 1 else _node("Identity", "taken", "y")


def _zip_map(_: int | None, **labels: Any) -> _Nodes:
    """The scores stay a matrix, with a column for each label."""
    yield _node("Identity", "x", "y")


DEFINITIONS: dict[str, Callable[..., _Nodes]] = {
    "ImageScaler": _image_scaler,
    "ai.onnx.ml.ArrayFeatureExtractor": _array_feature_extractor,
    "ai.onnx.ml.LinearClassifier": _linear_classifier,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.Scaler": _scaler,
    "ai.onnx.ml.ZipMap": _zip_map,
}


def definition_of(name: str, node: NodeProto, rank: int | None) -> FunctionProto:
    """Raises a ValueError that says what the node has that is not supported."""
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    try:
        nodes = list(DEFINITIONS[name](rank, **attributes))
    except KeyError as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    except TypeError:
        raise ValueError(f"the attributes {', '.join(attributes) or '(none)'}") from None
    opset = helper.make_opsetid("", 13)
    return helper.make_function(node.domain, node.op_type, ["x", "i"], ["y", "z"], nodes, [opset])
