"""Runs the list of cases: values against NumPy, and gradients against finite differences."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from derivatives import check_second_derivatives
from operands import leaves

import cysinga as cs
from cysinga import autograd, tensor
from cysinga._ops import table

ROWS = {
    node.args[0].value
    for node in ast.walk(ast.parse(Path(table.__file__).read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("unary", "binary", "ternary")
}
SIMD_KERNELS = {"sum", "prod", "var", "max", "min", "argmax", "argmin", "any", "all", "norm"}
SIMD_KERNELS |= {"softmax", "log_softmax", "as_type", "contiguous", *ROWS}
BY_ORDER = {"max", "min", "sort", "topk", "row_max", "norm", "median", "unique"}

# What cannot be compared with a NumPy function, and the file that tests it.
TESTED_IN = {
    "ops/test_exchange.py": """from_numpy to_numpy from_dlpack item tolist __array__
        __array_function__ __dlpack__ __dlpack_device__ __buffer__ __release_buffer__ __reduce__
        __setstate__ __repr__ __format__ __bool__ __int__ __float__ __index__
        __len__ __contains__ __hash__""",
    "ops/test_random.py": "rand randn randint permutation uniform gaussian bernoulli",
    "engine/test_autograd.py": "backward grad requires_grad",
    "helpers/network_calls.py": "cdist scatter index_add bincount quantile",
    "ops/test_research_functions.py": "multinomial log_loss divergence log_divergence",
    "engine/test_hooks.py": "register_hook",
    "core/test_memory.py": """Block block shape strides ndim size dtype device is_contiguous
        to_device to_host""",
    "ops/test_bad_input.py": "__delitem__",
}
TYPE_MACHINERY = {"__doc__", "__new__", "__init__", "__module__", "__pyx_vtable__"}
TYPE_MACHINERY |= {"__dir__", "__array_ufunc__", "__cuda_array_interface__"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def run(case, call):
    arguments = call.tensors()
    try:
        result = case.function(*arguments, **call.options)
    except Exception as error:
        error.add_note(f"{case.name}: {call}")
        raise
    case.check(result, call)
    given = zip(leaves(arguments, tensor.Tensor), leaves(call.arguments, np.ndarray), strict=True)
    for after, before in list(given)[case.in_place :]:
        assert tensor.to_numpy(after).tobytes() == before.tobytes(), "an input was changed"
    if case.in_place:
        assert result is arguments[0]


@each(CASES)
def test_values(case):
    for call in case.examples(40):
        run(case, call)


@each(CASES)
def test_values_across_tiles_and_threads(case):
    cs.set_num_threads(3)
    for call in case.examples(2 if case.name in ROWS or "__" in case.name else 5, "large"):
        run(case, call)


@each([case for case in CASES if case.name in SIMD_KERNELS])
def test_values_on_each_instruction_set(case, variant):
    for call in case.examples(12) + case.examples(0 if case.name in ROWS else 6, "large"):
        run(case, call)


@each([case for case in CASES if case.gradient])
def test_gradients(case):
    for call in case.examples(20, "smooth"):
        try:
            check_gradient(case, call)
        except Exception as error:
            error.add_note(f"{case.name}: {call}")
            raise


@each([case for case in CASES if case.gradient])
def test_second_derivatives(case):
    for call in case.examples(8, "smooth"):
        try:
            check_gradient(case, call, check_second_derivatives)
        except Exception as error:
            error.add_note(f"{case.name}: {call}")
            raise


def check_gradient(case, call, check=autograd.gradcheck):
    def rebuilt(value, replacements):
        if isinstance(value, list | tuple):
            return type(value)(rebuilt(part, replacements) for part in value)
        return next(replacements) if isinstance(value, tensor.Tensor) else value

    def function(*tensors):
        first, *rest = rebuilt(arguments, iter(tensors))
        return case.function(first.clone() if case.in_place else first, *rest, **call.options)

    arguments = call.tensors()
    tensors = leaves(arguments, tensor.Tensor)
    arrays = leaves(call.arguments, np.ndarray)
    if case.name.split()[0] in BY_ORDER:
        # These have no derivative at a tie: within a broadcast input, or by chance in a large one.
        if tensors[0].size > 200:
            return
        tensors = [x + tensor.rand(x.shape, x.dtype) / 8 for x in tensors]
    for x in tensors:
        x.requires_grad = x.dtype == np.float64
    if any(x.requires_grad for x in tensors) and max(x.size for x in arrays) < 2000:
        outputs = leaves(function(*tensors), tensor.Tensor)
        floats = [tensor.to_numpy(y) for y in outputs if y.dtype.kind == "f"]
        if floats and all(y.dtype == np.float64 and np.isfinite(y).all() for y in floats):
            check(function, tensors)


def test_every_operation_has_a_case():
    covered = {case.name.split()[0] for case in CASES}
    for file, names in TESTED_IN.items():
        text = (Path(__file__).parents[1] / file).read_text()
        for name in names.split():
            assert re.search(rf"\b{name}\b", text), f"{file} does not mention {name}"
            covered.add(name)
    functions = {name for name in tensor.__all__ if callable(getattr(tensor, name))}
    members = {name for name in vars(tensor.Tensor) if not re.match("_[^_]", name)}
    members = {name for name in members if hasattr(tensor.Tensor, name)}  # not just a hint
    assert (functions | members | ROWS) - covered - TYPE_MACHINERY == set()


def test_a_method_is_the_function_of_the_same_name():
    for name in set(tensor.__all__) & set(vars(tensor.Tensor)):
        assert getattr(tensor.Tensor, name, getattr(tensor, name)) is getattr(tensor, name)


def test_every_public_function_says_what_it_does():
    for name in tensor.__all__:
        assert getattr(tensor, name).__doc__ or name == "bfloat16", name
