"""The Tensor, its dtypes and its operations, with NumPy's meanings.

Most methods of `Tensor` are the function of the same name, whose first argument is the tensor.
"""

from typing import TYPE_CHECKING

from cysinga._core import Block, Tensor
from cysinga._ops import backward as _backward  # noqa: F401 (these two only add methods)
from cysinga._ops import indexing as _indexing  # noqa: F401
from cysinga._ops.arguments import bfloat16, float16, float32, float64, int8, int32, int64, uint8
from cysinga._ops.arguments import bool_ as bool
from cysinga._ops.classification import log_softmax, softmax
from cysinga._ops.copies import as_type, clone, contiguous
from cysinga._ops.creation import (
    arange,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from cysinga._ops.distances import cdist
from cysinga._ops.einsum import einsum
from cysinga._ops.exchange import from_numpy, to_numpy
from cysinga._ops.joining import (
    concatenate,
    diag,
    meshgrid,
    pad,
    repeat,
    roll,
    split,
    stack,
    tile,
    tril,
    triu,
)
from cysinga._ops.pointwise import clip, div, isclose, nan_to_num, pow, where
from cysinga._ops.products import dot, matmul, outer, tensordot
from cysinga._ops.random import multinomial, permutation, rand, randint, randn
from cysinga._ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    sum,
    var,
)
from cysinga._ops.scans import cumprod, cumsum
from cysinga._ops.scatter import bincount, index_add, scatter
from cysinga._ops.selection import gather, nonzero, scatter_add, take
from cysinga._ops.sharing import from_dlpack
from cysinga._ops.singa import (
    add_column,
    add_row,
    average,
    axpy,
    concatenate_columns,
    concatenate_rows,
    copy_columns,
    copy_data_to_from,
    copy_rows,
    div_column,
    div_row,
    l1,
    l2,
    mult,
    mult_column,
    mult_row,
    reset_like,
    row_max,
    scale,
    slice_rows,
    sub_column,
    sub_row,
    sum_all,
    sum_columns,
    sum_rows,
    threshold,
)
from cysinga._ops.sorting import argsort, median, quantile, searchsorted, sort, topk, unique
from cysinga._ops.spellings import FUNCTIONS as _PYTORCHS
from cysinga._ops.table import (
    abs,
    add,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    reciprocal,
    relu,
    remainder,
    right_shift,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)
from cysinga._ops.views import (
    broadcast_to,
    diagonal,
    expand_dims,
    flatten,
    flip,
    moveaxis,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from cysinga._utils.hints import module_getattr

# fmt: off
__all__ = [
    "Block", "Tensor", "abs", "add", "add_column", "add_row", "all", "any", "arange", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort",
    "as_type", "average", "axpy", "bfloat16", "bincount", "bitwise_and", "bitwise_or",
    "bitwise_xor", "bool", "broadcast_to", "cdist", "ceil", "clip", "clone", "concatenate",
    "concatenate_columns", "concatenate_rows", "contiguous", "copy_columns", "copy_data_to_from",
    "copy_rows", "copysign", "cos", "cosh", "cumprod", "cumsum", "diag", "diagonal", "div",
    "div_column", "div_row", "divide", "dot", "einsum", "equal", "erf", "exp", "expand_dims",
    "expm1", "eye", "flatten", "flip", "float16", "float32", "float64", "floor", "floor_divide",
    "from_dlpack", "from_numpy", "full", "full_like", "gather", "greater", "greater_equal", "hypot",
    "index_add", "int32", "int64", "int8", "invert", "isclose", "isfinite", "isinf", "isnan", "l1",
    "l2", "left_shift", "less", "less_equal", "linspace", "log", "log10", "log1p", "log2",
    "log_softmax", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "matmul", "max", "maximum", "mean", "median", "meshgrid", "min", "minimum",
    "moveaxis", "mult", "mult_column", "mult_row", "multinomial", "multiply", "nan_to_num",
    "negative", "nonzero", "norm", "not_equal", "ones", "ones_like", "outer", "pad", "permutation",
    "pow", "prod", "quantile", "rand", "randint", "randn", "reciprocal", "relu", "remainder",
    "repeat", "reset_like", "reshape", "right_shift", "roll", "round", "row_max", "rsqrt", "scale",
    "scatter", "scatter_add", "searchsorted", "sigmoid", "sign", "sin", "sinh", "slice_rows",
    "softmax", "softplus", "sort", "split", "sqrt", "square", "squeeze", "stack", "std",
    "sub_column", "sub_row", "subtract", "sum", "sum_all", "sum_columns", "sum_rows", "swapaxes",
    "take", "tan", "tanh", "tensordot", "threshold", "tile", "to_numpy", "topk", "transpose",
    "tril", "triu", "trunc", "uint8", "unique", "var", "where", "zeros", "zeros_like",
]
# fmt: on

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(__name__, _PYTORCHS)
