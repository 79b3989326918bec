"""Compiling kernel source for the CPU, and checking the same source with NVRTC."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy  # noqa: F401
from cupy.cuda import nvrtc

from cysinga._backends.cuda.compiler import compile_source
from cysinga._backends.cuda.source import Source
from cysinga._utils.files import write_atomically
from emulator.nvrtc import Nvrtc

HERE = Path(__file__).parent
NVRTCS = {version: Nvrtc(version) for version in (13, 12)}
nvrtc.getVersion()  # which loads CuPy's, before the stand-in takes its place
ARCHITECTURES = (75, 80, 90)
EVERY_TARGET = bool(os.environ.get("EMULATOR_EVERY_TARGET"))
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-fno-exceptions"]
# A GPU stops at a misaligned access too.
FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]
FLAGS += ["-Wl,-Bsymbolic"]  # a kernel may have the name of a function in the C library
FLAGS += os.environ.get("EMULATOR_FLAGS", "").split()

# What was compiled is kept under a name that changes with the emulator and with these checks.
_HEADERS = "".join((HERE / name).read_text() for name in ("cuda.h", "tensor_cores.h"))
_OWN_TEXT = _HEADERS + "".join(
    (HERE / name).read_text() for name in ("threads.cpp", "compiling.py")
)
_DIGEST = hashlib.sha256(f"{FLAGS}{EVERY_TARGET}{_OWN_TEXT}".encode()).hexdigest()[:12]
CACHE = Path(os.environ.get("EMULATOR_CACHE", HERE.parents[2] / "build" / "emulator"), _DIGEST)


def _compile(text, optimise):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "kernels.so")
        command = [os.environ.get("CXX", "c++"), *FLAGS, optimise, "-xc++", "-", "-o", out]
        command += ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # linking libstdc++ is slow
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]
        return out.read_bytes()


@functools.cache
def threads_library():
    path = CACHE / "threads.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _compile((HERE / "threads.cpp").read_text(), "-O2"))
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.emulate_launch.restype = ctypes.c_char_p
    library.emulate_launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_uint] * 5
    return library


def compile_for_cpu(text):
    """The bytes of a shared library with a `run_` and a `sizes_` function for each kernel."""
    code = Source(text)
    exports = "".join(f"EXPORT({name})\n" for name in code.kernels)
    # There are hundreds of elementwise kernels, and each does little work.
    optimise = "-Og" if "elementwise" in code.kernels else "-O2"
    with ThreadPoolExecutor() as threads:
        checks = [threads.submit(check_with_nvrtc, code, *each) for each in targets_of(code)]
        library = _compile(f"{_HEADERS}\n{text}\n{exports}", optimise)
    for check in checks:
        check.result()
    return library


def targets_of(code):
    """Versions of NVRTC with architectures: the newest of both and the oldest, or else all."""
    architectures = ARCHITECTURES[1:] if "mma.sync" in code.text else ARCHITECTURES
    every = [(version, architecture) for version in NVRTCS for architecture in architectures]
    return every if EVERY_TARGET else [(13, architectures[-1]), (12, architectures[0])]


def check_with_nvrtc(code, version, architecture):
    """It compiles, and takes the parameters that the launcher has read from its declarations."""
    declared = {name: list(map(_as_ptx, k.parameters)) for name, k in code.kernels.items()}
    assert compiled_parameters(report_on(code.text, version, architecture)) == declared


def report_on(text, version, architecture):
    """The PTX and the assembler's log, from a compilation that went all the way to machine code."""
    compiler = NVRTCS[version]
    digest = hashlib.sha256(f"{compiler.getVersion()}{architecture}{text}".encode()).hexdigest()
    path = CACHE.parent / "reports" / digest
    if not path.exists():
        spy = compiler.keeping_report()
        assert compile_source(spy, text, f"sm_{architecture}").startswith(b"\x7fELF")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, spy.report)
    return path.read_text()


def compiled_parameters(ptx):
    def kind(declaration):
        if struct := re.search(r"\.align (\d+) \.b8 \w+\[(\d+)\]", declaration):
            return f"struct of {struct[2]} aligned to {struct[1]}"
        letter, bits = re.search(r"\.([usfb])(\d+)", declaration).groups()
        return f"{'float' if letter == 'f' else 'integer'} of {int(bits) // 8}"

    entries = re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx)
    return {name: list(map(kind, parameters.split(","))) for name, parameters in entries}


def _as_ptx(parameter):
    dtype = parameter.dtype
    if parameter.is_pointer:
        return "integer of 8"
    if dtype.names:
        return f"struct of {dtype.itemsize} aligned to {dtype.alignment}"
    return f"{'float' if dtype.kind == 'f' else 'integer'} of {dtype.itemsize}"
