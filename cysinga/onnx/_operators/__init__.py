"""ONNX's operators, as mappings onto cysinga's operations. Importing a family enters it."""

from cysinga.onnx._operators import (  # noqa: F401
    control,
    convolution,
    elementwise,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    sources,
)
from cysinga.onnx._operators.table import OPERATORS as OPERATORS
