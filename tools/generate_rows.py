"""Write the C loops for the elementwise table. The build runs this.

Usage: generate_rows.py ROW_PY TABLE_PY OUTPUT_C
"""

import ast
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ARITY = {"unary": 1, "binary": 2, "ternary": 3}
# The dtypes that loops compute in, with their kind and C type. float16 uses float32's loop.
DTYPES = {
    "BOOL": ("b", "uint8_t"),
    "UINT8": ("i", "uint8_t"),
    "INT32": ("i", "int32_t"),
    "INT64": ("i", "int64_t"),
    "FLOAT32": ("f", "float"),
    "FLOAT64": ("f", "double"),
}


def read_rows(table: Path, row_class: Any) -> Iterator[Any]:
    for node in ast.walk(ast.parse(table.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ARITY:
            name, expression, *gradients = map(ast.literal_eval, node.args)
            options = {
                str(keyword.arg): ast.literal_eval(keyword.value)
                for keyword in node.keywords
                if keyword.arg not in ("doc", "operator")
            }
            arity = ARITY[getattr(node.func, "id", "")]
            yield row_class(name, arity, expression, tuple(gradients), **options)


def loop(
    name: str, dtype: str, variables: str, expression: str, gives_bool: bool, fast: Any
) -> str:
    is_bool = dtype == "BOOL"
    truth = " != 0" if is_bool else ""
    result_type = "uint8_t" if gives_bool else "T"
    pointers = "".join(
        f"    const T *{v}_values = (const T *)operands[{place}];\n"
        for place, v in enumerate(variables, 1)
    )
    loads = "".join(f"T {v} = {v}_values[i]{truth}; " for v in variables)

    def each(statement: str) -> str:
        return f"INDEPENDENT_FOR (int64_t i = 0; i < count; i++) {{ {loads}{statement}; }}"

    body = f"    {each(f'out[i] = ({expression}){truth}')}\n"
    if fast and dtype == "FLOAT32":
        condition, quick = fast
        body = (
            f"    int all = 1;\n    {each(f'all &= {condition}')}\n"
            f"    if (all) {{ {each(f'out[i] = {quick}')} }}\n"
            f"    else {{ {each(f'out[i] = {condition} ? {quick} : {expression}')} }}\n"
        )
    return (
        f"static void {name}_{dtype}(int64_t count, char *const *operands) {{\n"
        f"    typedef {DTYPES[dtype][1]} T;\n    enum {{ IS_BOOL = {int(is_bool)} }};\n"
        f"    {result_type} *out = ({result_type} *)operands[0];\n{pointers}{body}}}\n"
    )


def main(row_path: str, table_path: str, output_path: str) -> None:
    definitions = runpy.run_path(row_path)
    loops, entries = [], []

    def add(
        name: str, expressions: dict[str, str], variables: str, gives_bool: bool, fast: Any
    ) -> None:
        for dtype, expression in expressions.items():
            loops.append(loop(name, dtype, variables, expression, gives_bool, fast))
        slots = ", ".join(f"[CS_{dtype}] = {name}_{dtype}" for dtype in expressions)
        entries.append(f'    {{"{name}", {int(gives_bool)}, {{{slots}}}}},\n')

    for row in read_rows(Path(table_path), definitions["Row"]):
        expressions = {
            dtype: row.expression if kind == "f" else row.integer or row.expression
            for dtype, (kind, _) in DTYPES.items()
            if kind in definitions["KINDS"][row.rule]
        }
        add(row.name, expressions, "abc"[: row.arity], row.rule == "compare", row.fast)
        for operand, gradient in enumerate(row.gradients):
            if gradient != "g":
                expressions = dict.fromkeys(("FLOAT32", "FLOAT64"), gradient)
                variables = definitions["variables_in"](gradient)
                add(row.gradient_kernel(operand), expressions, variables, False, None)

    Path(output_path).write_text(
        "/* Generated from the elementwise table. */\n"
        + '#include "cysinga/_backends/cpu/simd/scalar_math.h"\n\n'
        + "\n".join(loops)
        + f"\nconst cs_row OF_VARIANT(rows)[] = {{\n{''.join(entries)}    {{0}},\n}};\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
