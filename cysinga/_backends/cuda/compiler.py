"""Compiling kernel source with NVRTC, once for each machine.

CuPy's own route is not used because it always flushes float32 denormals to zero.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cysinga._utils.extras import install_command
from cysinga._utils.files import write_atomically


def compile_source(nvrtc: Any, source: str, target: str) -> bytes:
    """A cubin for a target such as sm_80, or PTX for one such as compute_80."""
    with compiled_program(nvrtc, source, target) as program:
        code: bytes = (nvrtc.getCUBIN if target.startswith("sm") else nvrtc.getPTX)(program)
    return code + b"\0"  # CuPy takes the last byte, a zero, for the end of a string


@contextlib.contextmanager
def compiled_program(nvrtc: Any, source: str, target: str, *options: str) -> Iterator[Any]:
    asked = re.findall(r"^// nvrtc: (\S+)", source, re.M)
    program = nvrtc.createProgram(source, "cysinga.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={target}", "--std=c++17", *asked, *options])
        yield program
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(
            f"cuda: a kernel does not compile for {target}: {error}\n{log}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


@contextlib.contextmanager
def compiled_file(nvrtc: Any, source: str, architecture: int) -> Iterator[Path]:
    """The path of the compiled source, which is in the user's cache if that can be written."""
    target = _target(nvrtc, architecture)
    digest = hashlib.sha256(f"{nvrtc.getVersion()} {target} {source}".encode()).hexdigest()
    name = f"{digest[:32]}.{'cubin' if target.startswith('sm') else 'ptx'}"
    path = Path(os.environ.get("CYSINGA_KERNEL_CACHE") or _user_cache(), "kernels", name)
    with contextlib.ExitStack() as cleanup:
        if not os.access(path, os.R_OK):
            code = compile_source(nvrtc, source, target)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, code)
            except OSError:
                path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), name)
                path.write_bytes(code)
        yield path


def _user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("cysinga")


def _target(nvrtc: Any, architecture: int) -> str:
    known = nvrtc.getSupportedArchs()
    older = [each for each in known if each <= architecture]
    if not older:
        raise OSError(
            f"cuda: this NVRTC no longer compiles for compute capability {architecture / 10}; "
            f"run {install_command('cuda12')}"
        )
    # For a GPU that is newer than the compiler, the driver finishes the job.
    return f"sm_{architecture}" if architecture in known else f"compute_{max(older)}"
