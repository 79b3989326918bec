"""The gradients of the elementwise table's rows, in a form that can be differentiated again."""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cysinga._core import Tensor, compute_dtype, empty, empty_like, launch
from cysinga._engine.autograd import copy_into, linear_map
from cysinga._engine.op import OPS
from cysinga._ops.row import Row, variables_in

_Values = dict[str, Any]

# With these, ``c ? p : q`` parses as ``c if p else q``, whose parts are then in C's order.
_AS_PYTHON = {"(T)": "", "&&": " and ", "||": " or ", "?": " if ", ":": " else "}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.USub: operator.neg, ast.And: operator.and_, ast.Or: operator.or_, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "fabs": abs,
    "pow": operator.pow,
    "falling_exp": lambda x: x.exp(),
    "normcdf": lambda x: (x * math.sqrt(0.5)).erf() * 0.5 + 0.5,
}


def recorded_gradient(row: Row, place: int, values: _Values, run: Callable[..., Tensor]) -> Any:
    """`values` has g, and what else the gradient names. `run` launches a gradient's kernel."""
    tree, names = _parsed(row.gradients[place]), variables_in(row.gradients[place])
    if any(name != "g" and _is_tracked(values[name]) for name in _operands(tree)):
        dtype = compute_dtype(values["g"].dtype)
        found = _evaluate(tree, {name: _cast(values[name], dtype) for name in names})
        return found if found.shape == values["g"].shape else found.broadcast_to(values["g"].shape)

    # As with relu, nothing but g has a derivative here, so the kernel is its own gradient.
    def kernel(g: Tensor, *others: Any) -> Tensor:
        return run(g, row.gradient_kernel(place), (g, *others) if names else ())

    return linear_map(kernel, kernel, values["g"], *(values[name] for name in names[1:]))


@functools.cache
def _parsed(expression: str) -> ast.expr:
    for spelling in _AS_PYTHON.items():
        expression = expression.replace(*spelling)
    return ast.parse(expression, mode="eval").body


@functools.cache
def _operands(tree: ast.AST) -> frozenset[str]:
    """The variables that it computes with, and does not just compare."""
    if isinstance(tree, ast.Name):
        return frozenset([tree.id] if len(tree.id) == 1 else [])
    parts = () if isinstance(tree, ast.Compare) else ast.iter_child_nodes(tree)
    return frozenset().union(*map(_operands, parts))


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _cast(value: Any, dtype: Any) -> Any:
    is_other = isinstance(value, Tensor) and value.dtype is not dtype
    return copy_into(empty_like(value, dtype), value) if is_other else value


def _evaluate(tree: ast.expr, values: _Values) -> Any:
    def applied(operation: ast.AST, *operands: ast.expr) -> Any:
        return _OPERATORS[type(operation)](*(_evaluate(each, values) for each in operands))

    match tree:
        case ast.Constant(number):
            return number
        case ast.Name(name):
            return values[name]
        case ast.UnaryOp(operation, operand):
            return applied(operation, operand)
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            return applied(operation, left, right)
        case ast.BoolOp(operation, operands):
            return applied(operation, *operands)
        case ast.Call(ast.Name(name), arguments):
            first, *rest = (_evaluate(each, values) for each in arguments)
            return (_FUNCTIONS.get(name) or OPS[name])(_as_tensor(first, values["g"]), *rest)
        case ast.IfExp(if_true, condition, if_false):
            chosen = _evaluate(condition, values)
            if not isinstance(chosen, Tensor):
                return _as_tensor(_evaluate(if_true if chosen else if_false, values), values["g"])
            branches = _branch(if_true, chosen, values), _branch(if_false, ~chosen, values)
            return OPS["choose"](chosen, _as_tensor(branches[0], values["g"]), branches[1])
    raise NotImplementedError(ast.dump(tree))


def _branch(tree: ast.expr, is_taken: Tensor, values: _Values) -> Any:
    """Where it is not taken it may overflow, and 0 times that must not reach the variables."""
    guarded = {
        name: OPS["choose"](is_taken, values[name], values[name].detach())
        for name in _operands(tree)
        if _is_tracked(values[name]) and not isinstance(tree, ast.Name)
    }
    return _evaluate(tree, values | guarded)


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    result = empty((), like.dtype, like.device)
    launch("copy", (result,), (value,))
    return result
