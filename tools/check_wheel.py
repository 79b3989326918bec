"""Check that a wheel is small, and holds every file of the package that users need."""

import sys
import zipfile
from pathlib import Path

MOST_BYTES = 5_000_000
SHIPPED = (".py", ".pyi", ".typed", ".pxd", ".cu", ".cuh", ".npz", ".txt", ".csv")
ROOT = Path(__file__).parent.parent


def problems_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA")))
    sources = [path.relative_to(ROOT) for path in (ROOT / "cysinga").rglob("*")]
    problems = [
        f"{path} is missing"
        for path in sources
        if path.suffix in SHIPPED and path.as_posix() not in names
    ]
    compiled = {name.partition(".")[0] for name in names if name.endswith((".so", ".pyd"))}
    problems += [
        f"{path} was not compiled"
        for path in sources
        if path.suffix == ".pyx" and path.with_suffix("").as_posix() not in compiled
    ]
    problems += [f"{name} is a cache" for name in names if "__pycache__" in name]
    if not any(name.endswith("/LICENSE") for name in names) or b"Apache-2.0" not in metadata:
        problems.append("the licence is missing")
    if wheel.stat().st_size > MOST_BYTES:
        problems.append(f"it is larger than {MOST_BYTES:,} bytes")
    return problems


if __name__ == "__main__":
    for wheel in map(Path, sys.argv[1:]):
        if problems := problems_of(wheel):
            sys.exit("\n".join(f"{wheel.name}: {problem}" for problem in problems))
        print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.2f} MB")
