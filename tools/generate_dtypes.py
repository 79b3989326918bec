"""Write the table of dtypes as a C header. The build runs this.

Usage: generate_dtypes.py DTYPES_PY OUTPUT_H
"""

import runpy
import sys
from collections.abc import Iterable
from pathlib import Path


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def main(dtypes_path: str, output_path: str) -> None:
    definitions = runpy.run_path(dtypes_path)
    table = definitions["TABLE"]
    each = " ".join(f"X({row.name.upper()}, {row.ctype}, __VA_ARGS__)" for row in table)
    columns = {
        "cs_kinds[]": (repr(row.kind) for row in table),
        "cs_itemsizes[]": (row.size for row in table),
        "cs_compute_dtypes[]": (f"CS_{row.compute.upper()}" for row in table),
        "cs_promotions[][CS_DTYPES]": map(braced, definitions["promotions"]()),
    }
    lines = [
        "/* Generated from the table of dtypes. A macro cannot call itself, so there are two. */",
        f"#define CS_EACH_DTYPE(X, ...) {each}",
        f"#define CS_EACH_DTYPE_AGAIN(X, ...) {each}",
        f"enum {braced([*(f'CS_{row.name.upper()}' for row in table), 'CS_DTYPES'])};",
        *(f"static const char {name} = {braced(values)};" for name, values in columns.items()),
    ]
    Path(output_path).write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
