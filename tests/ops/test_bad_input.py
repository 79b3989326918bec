"""Bad input gives a defined result or a clear exception, and never ends the process."""

import contextlib
import itertools
import math
import operator
import re

import numpy as np
import pytest
from cases import CASES
from numpy.exceptions import AxisError

from cysinga import autograd, tensor

PYTHONS_OWN = (ValueError, TypeError, IndexError, MemoryError)


class Forgetful(tensor.Tensor):
    def __init__(self):
        pass


def matrix(dtype=tensor.float32):
    return tensor.ones((2, 3), dtype)


TAKE_AN_AXIS = """sum mean var std prod max min argmax argmin any all logsumexp cumsum cumprod sort
    argsort median softmax log_softmax flip squeeze expand_dims average"""


@pytest.mark.parametrize("name", TAKE_AN_AXIS.split())
@pytest.mark.parametrize("axis", [3, -4, 2**70, -(2**31)])
def test_an_axis_out_of_range(name, axis):
    with pytest.raises(AxisError, match="mean" if name == "average" else name):
        getattr(tensor, name)(matrix(), axis)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"add.*\(2, 3\) and \(2, 4\)", lambda: matrix() + tensor.ones((2, 4))),
        (ValueError, r"matmul.*\(2, 3\) and \(2, 3\)", lambda: matrix() @ matrix()),
        (ValueError, r"add.*\(2, 3\).*in place", lambda: tensor.ones(3).__iadd__(matrix())),
        (ValueError, r"reshape.*\(2, 3\)", lambda: matrix().reshape(4, -1)),
        (ValueError, "reshape", lambda: matrix().reshape(-1, -1)),
        (ValueError, "reshape", lambda: matrix().reshape(-2, -3)),
        (ValueError, "reshape", lambda: tensor.ones(0).reshape(0, -1)),
        (ValueError, "reshape", lambda: matrix().reshape(2**63 + 3, 2)),
        (ValueError, "reshape", lambda: tensor.ones(0).reshape(2**32, 2**32)),
        (ValueError, "sum.*repeated", lambda: matrix().sum((0, -2))),
        (ValueError, "transpose", lambda: matrix().transpose(0, 0)),
        (ValueError, "transpose", lambda: matrix().transpose(0)),
        (ValueError, "max.*no elements", lambda: tensor.ones((0, 2)).max(0)),
        (ValueError, "concatenate", lambda: tensor.concatenate([matrix(), matrix().T])),
        (ValueError, "concatenate", lambda: tensor.concatenate([])),
        (ValueError, "topk", lambda: matrix().topk(4)),
        (ValueError, "einsum", lambda: tensor.einsum("ij,ij", matrix(), matrix().T)),
        (ValueError, "broadcast", lambda: tensor.ones(1).broadcast_to(2).set_value(0)),
        (ValueError, "pow", lambda: matrix(tensor.int32) ** -1),
        (ValueError, "add.*256.*uint8", lambda: matrix(tensor.uint8) + 256),
        (ValueError, "multiply.*int64", lambda: matrix(tensor.int64) * 2**63),
        (ValueError, "add.*float32", lambda: matrix() + 10**400),
        (ValueError, "add.*int32", lambda: matrix(tensor.int32) + 10**5000),
        (ValueError, "set_value.*nan", lambda: matrix(tensor.int32).set_value(math.nan)),
        (ValueError, "set_value.*300", lambda: matrix(tensor.uint8).set_value([1, 2, 300])),
        (ValueError, "full", lambda: tensor.full(2, 2**64)),
        (ValueError, "arange", lambda: tensor.arange(0, math.inf)),
        (ValueError, "arange", lambda: tensor.arange(300, dtype=tensor.uint8)),
        (ValueError, "repeat", lambda: tensor.ones(4).repeat([2**62] * 4)),
        (ValueError, "randint", lambda: tensor.randint(0, 5, 3, tensor.bool)),
        (ValueError, "negative", lambda: tensor.zeros((2, -1))),
        (ValueError, "too large", lambda: tensor.zeros((2**32, 2**32))),
        (ValueError, "too large", lambda: tensor.zeros(2**64)),
        (ValueError, "too large", lambda: tensor.ones(1).broadcast_to((2**40, 2**40))),
        (ValueError, "too large", lambda: (x := tensor.ones(1).broadcast_to(2**40)) + x[:, None]),
        (ValueError, "16 dimensions", lambda: tensor.zeros((1,) * 17)),
        (ValueError, "16 dimensions", lambda: matrix()[(None,) * 15]),
        (ValueError, "16 dimensions", lambda: matrix().reshape((6,) + (1,) * 16)),
        (ValueError, "16 dimensions", lambda: tensor.from_numpy(np.ones((1,) * 17))),
        (MemoryError, "GiB", lambda: tensor.zeros(2**55)),
        (MemoryError, "GiB", lambda: tensor.ones(1).broadcast_to(2**55) + 1),
        (IndexError, "take.*6", lambda: matrix().take([6])),
        (IndexError, "gather.*-4", lambda: matrix().gather([[-4]], 1)),
        (IndexError, "scatter_add.*2", lambda: matrix().scatter_add([[2]], 1, 0)),
        (IndexError, "slice_rows", lambda: tensor.slice_rows(matrix(), 1, 3)),
        (IndexError, "copy_columns", lambda: tensor.copy_columns(matrix(), 2, 1)),
        (IndexError, "copy_data", lambda: tensor.copy_data_to_from(matrix(), matrix(), 6, 1)),
        (TypeError, "add.*in place", lambda: matrix(tensor.int32).__iadd__(0.5)),
        (TypeError, "subtract.*bool", lambda: matrix(tensor.bool) - matrix(tensor.bool)),
        (TypeError, "bitwise_and.*float32", lambda: matrix() & 1),
        (TypeError, "exp.*NoneType", lambda: tensor.exp(None)),
        (TypeError, "sum.*ndarray", lambda: tensor.sum(np.ones(2))),
        (TypeError, "take.*integers", lambda: matrix().take([0.5])),
        (TypeError, "complex", lambda: matrix() * 1j),
        (TypeError, "int16", lambda: matrix().as_type(np.int16)),
        (TypeError, "device", lambda: tensor.zeros(2, device="cuda")),
        (TypeError, "add.*stack", lambda: matrix() + [tensor.ones((), requires_grad=True)]),  # noqa: RUF005
        (TypeError, "delet", lambda: matrix().__delitem__(0)),
    ],
)
def test_errors_say_what_is_wrong(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [tensor.uint8, tensor.int32, tensor.int64], ids=str)
def test_integer_division_never_traps(dtype, variant):
    lowest = np.iinfo(dtype).min
    x = tensor.from_numpy(np.array([lowest, 0, 7], dtype))
    for divide in (operator.floordiv, operator.mod, lambda a, b: tensor.div(a, b, "trunc")):
        assert divide(x, 0).tolist() == [0, 0, 0]
    if lowest:
        assert (x // -1).tolist() == tensor.div(x, -1, "trunc").tolist() == [lowest, 0, -7]
        assert (x % -1).tolist() == [0, 0, 0]


def test_floats_become_integers_without_undefined_behaviour(variant):
    x = tensor.from_numpy(np.array([np.nan, np.inf, -np.inf, 1e30, -1.9] * 9))
    for dtype in (tensor.int32, tensor.int64):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for source in (x, x.as_type(tensor.float32)):
            assert source.as_type(dtype).tolist() == [0, high, low, high, -1] * 9


@pytest.mark.parametrize("dtype", [tensor.bool, tensor.uint8, tensor.int32, tensor.int64], ids=str)
def test_integers_compare_with_any_python_integer(dtype):
    values = [False, True] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = tensor.from_numpy(np.array(values, dtype))
    for number in (-1, 256, 2**31, 2**63, -(2**63) - 1, 10**400):
        for compare in (operator.eq, operator.lt, operator.ge):
            assert compare(x, number).tolist() == [compare(value, number) for value in values]


def test_sixteen_dimensions_work():
    array = np.arange(2**16).reshape((2,) * 16)
    x = tensor.from_numpy(array).T
    assert (x + x.T).sum((0, 5, 15)).tolist() == (array + array.T).sum((0, 5, 15)).tolist()


def hostile_values():
    return [
        None, "a", -1, 0, 2**31, 2**63, -(2**63), 10**400, math.nan, 1j, (), [[1], 2], [None],
        (2**62, 2**62), object(), np.zeros((0, 2)), np.array(["a"]), Forgetful(), tensor.ones(()),
        tensor.Tensor.__new__(tensor.Tensor), tensor.zeros((2, 0), tensor.bool),
        tensor.ones((1,) * 16), tensor.full(2, 2**62), tensor.ones(2, requires_grad=True),
    ]  # fmt: skip


# These would be right to spend minutes, or all memory, on a count of 2**31 or 16 axes.
COUNTING = re.compile("zeros|ones|full|Tensor|arange|linspace|eye|diag|pad|tile|repeat|split")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.filterwarnings("ignore")
def test_any_argument_may_be_anything(case):
    call, problems = case.examples(3)[-1], set()
    places = [*range(len(call.arguments)), *call.options]
    for place, value in itertools.product(places, hostile_values()):
        vast = (type(value) is int and value == 2**31) or getattr(value, "ndim", 0) == 16
        if vast and COUNTING.match(case.name):
            continue
        arguments, options = list(call.tensors()), dict(call.options)
        (options if isinstance(place, str) else arguments)[place] = value
        if place == 0 and not isinstance(value, tensor.Tensor):  # noqa: SIM102
            if getattr(tensor, case.name.split()[0], None) is not case.function:
                continue  # a method's own tensor
        try:
            result = case.function(*arguments, **options)
            if isinstance(result, tensor.Tensor) and result.requires_grad and result.size < 1000:
                result.sum().backward()
        except PYTHONS_OWN:
            pass
        except Exception as error:
            problems.add(f"argument {place} = {value!r:.30}: {error!r:.90}")
    assert not problems, "\n".join(problems)


def test_objects_made_behind_the_constructors_are_harmless():
    class Spy(autograd.Function):
        @staticmethod
        def forward(context, x):
            kinds.append(type(context))
            return x

    kinds = [tensor.Tensor, tensor.Block, type(matrix().device), type(matrix().device).__base__]
    Spy.apply(matrix())
    for kind in kinds:
        hollow = kind.__new__(kind)
        uses = [repr, np.asarray, lambda x: tensor.zeros(2, device=x), lambda x: x.block.ref_count]
        for use in uses + [operator.attrgetter(name) for name in dir(kind)]:
            with contextlib.suppress(Exception):
                use(hollow)
