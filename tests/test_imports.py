"""Imports point one way, and importing cysinga loads nothing heavy."""

import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import run_python

PACKAGE = Path(__file__).parents[1] / "cysinga"

# From the bottom up. A part imports only those before it.
CORE = ["_dtypes", "_launch", "_layout", "_blas", "_core"]
ORDER = f"""
    _utils {" ".join(CORE)} _engine _ops _graph _backends tensor _distributed device autograd
    functional linalg graph distributed _io initializer opt layer loss metric data callback _model
    _pretrained _tabular zoo sklearn onnx _torch _cli __main__
""".split()

# Taking in a CUDA array loads the GPU.
LAZY = {("_ops.sharing", f"_backends.cuda.{name}") for name in ("device", "requirements")}
# These may name a Model in annotations.
NAME_MODELS = ("callback", "data")


def sources():
    for path in PACKAGE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
            parts = path.relative_to(PACKAGE).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            if module != "__init__":
                yield re.sub(r"(_core|autograd)_.*", r"\1", module), path  # a .pxi is a part


def imports():
    """(importer, imported), also from within functions and under TYPE_CHECKING."""
    modules = {module for module, _ in sources()}
    for importer, path in sources():
        text = re.sub(r'""".*?"""|#[^\n]*', "", path.read_text("utf-8"), flags=re.S)
        assert not re.search(r"^ *(c?import cysinga|from \.)", text, re.M), path
        if importer.startswith(NAME_MODELS):
            text = re.sub(r"if TYPE_CHECKING:\n +from cysinga._model import .*", "", text)
        for package, names in re.findall(r"from cysinga([\w.]*) c?import (\([^)]*\)|.*)", text):
            for name in re.findall(r"(\w+)(?: as \w+)?", names):
                inner = f"{package}.{name}"[1:]
                imported = inner if inner in modules else package[1:]
                if imported and imported != importer:
                    yield importer, imported


def test_imports_point_down():
    def level(module):
        return ORDER.index(module.partition(".")[0])

    assert {pair for pair in imports() if level(pair[1]) > level(pair[0])} == LAZY


def test_imports_have_no_cycle():
    sorter = graphlib.TopologicalSorter()
    for importer, imported in set(imports()) - LAZY:
        sorter.add(importer, imported)
    order = list(sorter.static_order())
    assert order.index("_core") < order.index("_model.model")


def test_the_only_private_modules_at_the_root_are_the_cores():
    at_root = {module for module, path in sources() if path.parent == PACKAGE}
    assert {module for module in at_root if re.match("_[^_]", module)} == set(CORE)


def test_importing_cysinga_loads_no_extra():
    script = "import sys, cysinga; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "cysinga._core" in loaded
    assert not {
        *[
            "cupy",
            "huggingface_hub",
            "jinja2",
            "matplotlib",
            "mpi4py",
            "narwhals",
            "onnx",
            "PIL",
            "sklearn",
            "tokenizers",
            "torch",
        ]
    } & set(loaded)


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_importing_leaves_the_collector_as_it_was(switch):
    done = run_python(f"import gc; gc.{switch}(); import cysinga; print(gc.isenabled())")
    assert done.stdout.split() == [str(switch == "enable")], done.stderr


def test_the_zoo_and_onnx_are_imported_on_first_use():
    done = run_python("""
        import sys, cysinga
        assert not {"cysinga.zoo", "cysinga.onnx", "cysinga._pretrained"} & set(sys.modules)
        assert set(cysinga.__all__) <= set(dir(cysinga)) and not hasattr(cysinga, "zebra")
        assert cysinga.zoo is sys.modules["cysinga.zoo"]
        from cysinga import *
        assert onnx is sys.modules["cysinga.onnx"]
    """)
    assert done.returncode == 0, done.stderr


def test_a_new_process_knows_every_class_that_a_file_can_name():
    marked = re.compile(r"^@(?:saveable|composed)\n(?:@.*\n)*class _?(\w+)", re.M)
    names = [name for _, path in sources() for name in marked.findall(path.read_text("utf-8"))]
    assert {"Linear", "BasicBlock", "ImportedModel", "LanguageModel", "Tabular"} <= set(names)
    done = run_python(f"""
        from cysinga._io.config import _class_named
        print(*(_class_named(name).__name__.lstrip("_") for name in {names}))
    """)
    assert done.stdout.split() == names, done.stderr
