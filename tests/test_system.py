"""The platform layer: each test holds on Linux, macOS and Windows alike."""

import ast
import os
import sys
import threading
from pathlib import Path

import pytest

from cysinga._utils import system
from cysinga._utils.files import write_atomically

SOURCES = Path(__file__).parents[1] / "cysinga/_utils/system"
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")


def opened(path):
    return open(path, "a+b", opener=system.open_removable)


def test_both_systems_have_the_same_names():
    def names(file):
        body = ast.parse((SOURCES / file).read_bytes()).body
        found = [it.name for it in body if isinstance(it, ast.FunctionDef)]
        found += [ast.unparse(it.targets[0]) for it in body if isinstance(it, ast.Assign)]
        return {name for name in found if not name.startswith(("_", "("))}

    assert names("windows.py") == names("posix.py")


def test_a_lock_keeps_out_rivals_but_not_readers(tmp_path):
    with opened(tmp_path / "a") as first, opened(tmp_path / "a") as second:
        first.write(b"ab")
        first.seek(1)
        system.lock(first, wait=False)
        assert first.read() == b"b"
        assert second.read() == b"ab"
        with pytest.raises(BlockingIOError):
            system.lock(second, wait=False)
        threading.Timer(0.2, first.close).start()
        system.lock(second, wait=True)
        with opened(tmp_path / "a") as third, pytest.raises(BlockingIOError):
            system.lock(third, wait=False)


def test_a_locked_file_can_be_renamed_and_removed(tmp_path):
    with opened(tmp_path / "a") as file:
        system.lock(file, wait=False)
        system.replace(file.name, tmp_path / "b")
        assert os.listdir(tmp_path) == ["b"]
        (tmp_path / "b").unlink()
    assert not os.listdir(tmp_path)


def test_a_save_outlasts_a_reader_of_the_old_file(tmp_path):
    (path := tmp_path / "модель 1").write_bytes(b"old")
    with path.open("rb") as reader:
        threading.Timer(0.2, reader.close).start()
        write_atomically(path, b"new\n")
    assert path.read_bytes() == b"new\n"
    assert list(tmp_path.iterdir()) == [path]


@on_windows
def test_a_file_that_stays_open_is_kept_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(system.windows, "_PATIENCE", 0.1)
    (path := tmp_path / "net").write_bytes(b"old")
    with path.open("rb"), pytest.raises(PermissionError, match=r"has it open.*net"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@on_windows
def test_stars_are_expanded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b[1].jpg", "a[1].jpg", "a1.jpg", "x"):
        Path(name).touch()
    words = ["*[1].jpg", "?", "*", "5* film", ""]
    assert system.expand_wildcards(words) == ["a[1].jpg", "b[1].jpg", *words[1:]]


def test_a_command_quotes_what_a_shell_would_split():
    words = system.command_line(["--out", "R&D(1)", "my run", "runs/a-1"])
    assert words.replace('"', "'") == "--out 'R&D(1)' 'my run' runs/a-1"
