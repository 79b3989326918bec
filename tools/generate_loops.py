"""Write the C loops for the elementwise table. The build runs this.

Usage: generate_loops.py DTYPES_PY ROW_PY TABLE_PY OUTPUT_C
"""

import ast
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ARITY = {"unary": 1, "binary": 2, "ternary": 3}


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
    name: str, dtype: Any, variables: str, expression: str, gives_bool: bool, fast: Any
) -> str:
    is_bool = dtype.kind == "b"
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
    if fast and dtype.name == "float32":
        condition, quick = fast
        body = (
            f"    int all = 1;\n    {each(f'all &= {condition}')}\n"
            f"    if (all) {{ {each(f'out[i] = {quick}')} }}\n"
            f"    else {{ {each(f'out[i] = {condition} ? {quick} : {expression}')} }}\n"
        )
    return (
        f"static void {name}_{dtype.name}(int64_t count, char *const *operands) {{\n"
        f"    typedef {dtype.ctype} T;\n    enum {{ IS_BOOL = {int(is_bool)} }};\n"
        f"    {result_type} *out = ({result_type} *)operands[0];\n{pointers}{body}}}\n"
    )


def main(dtypes_path: str, row_path: str, table_path: str, output_path: str) -> None:
    definitions = runpy.run_path(row_path)
    dtypes = [row for row in runpy.run_path(dtypes_path)["TABLE"] if row.compute == row.name]
    loops, entries = [], []

    def add(
        name: str, expressions: dict[Any, str], variables: str, gives_bool: bool, fast: Any
    ) -> None:
        for dtype, expression in expressions.items():
            loops.append(loop(name, dtype, variables, expression, gives_bool, fast))
        slots = ", ".join(f"[CS_{d.name.upper()}] = {name}_{d.name}" for d in expressions)
        entries.append(f'    {{"{name}", {int(gives_bool)}, {{{slots}}}}},\n')

    for row in read_rows(Path(table_path), definitions["Row"]):
        expressions = {
            dtype: row.expression if dtype.kind == "f" else row.integer or row.expression
            for dtype in dtypes
            if dtype.kind in definitions["KINDS"][row.rule]
        }
        add(row.name, expressions, "abc"[: row.arity], row.rule == "compare", row.fast)
        for operand, gradient in enumerate(row.gradients):
            if gradient != "g":
                expressions = {dtype: gradient for dtype in dtypes if dtype.kind == "f"}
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
