"""The examples in the README and the manual run as written."""

import re
from pathlib import Path

import pytest

from cysinga._cli import main

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page.name != "gpu.md"  # tests/backends/cuda runs that
    and (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


def test_the_examples_are_found():
    assert {"README.md", "training.md", "tensors.md"} <= EXAMPLES.keys()


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "pandas", "sklearn"):
            raise
        pytest.skip(str(error))
    except OSError as error:
        if "the hub" not in str(error):
            raise
        pytest.skip(str(error))


def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    for command in re.findall(r"^\$ cysinga (.*)", page, re.M):
        assert main(command.split()) == 0
    assert (tmp_path / "run" / "model.onnx").exists()
