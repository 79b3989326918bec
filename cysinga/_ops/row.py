"""One row of the elementwise table. The build reads this file, so it imports nothing of ours."""

import re
from dataclasses import dataclass
from typing import Literal

Rule = Literal["float", "number", "any", "compare", "logical", "bits", "integer"]

# The kinds of dtype (bool, integer, float) that each rule computes in.
KINDS: dict[str, str] = {
    "float": "f",  # other operands become float32
    "number": "if",
    "any": "bif",
    "compare": "bif",  # gives bool
    "logical": "b",  # operands count as true unless they are 0
    "bits": "bi",
    "integer": "i",
}


@dataclass(frozen=True)
class Row:
    """C expressions in the operands a, b and c, whose type is T.

    A gradient may also use the result y and its gradient g; backward keeps what it names.
    """

    name: str
    arity: int
    expression: str
    gradients: tuple[str, ...] = ()
    rule: Rule = "float"
    integer: str = ""  # the expression for integers and bool, where it differs
    fast: tuple[str, str] | None = None  # for float32: a condition, and what vectorises under it

    def gradient_kernel(self, operand: int) -> str:
        return f"{self.name}_gradient_{'abc'[operand]}"


def variables_in(expression: str) -> str:
    """Those that a gradient reads, in the order that its kernel takes them."""
    return "".join(name for name in "gabcy" if re.search(rf"\b{name}\b", expression))
