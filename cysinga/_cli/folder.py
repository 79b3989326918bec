"""The folder of a run: its files, and the lock that keeps other runs out."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from cysinga._cli.settings import Settings
from cysinga._model import History, Model, fileformat
from cysinga._utils import system
from cysinga._utils.files import write_atomically
from cysinga.tensor import Tensor

_PICTURES = ("curves.png", "confusion.png", "predictions.png")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self._history = path / "history.json"
        self._settings = path / "run.json"
        self._lock = path / ".lock"
        self._is_new = not path.exists()

    @classmethod
    def numbered(cls, name: str) -> Self:
        """The first free runs/NAME-N. Making it is the test, so two runs cannot get the same."""
        Path("runs").mkdir(exist_ok=True)
        number = 1
        while True:
            folder = cls(Path("runs", f"{name}-{number}"))
            with suppress(FileExistsError):
                folder.path.mkdir()
                return folder
            number += 1

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. The system lets go of the lock however this process ends."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path}: --out must be a folder, and this is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise PermissionError(f"{self.path}: the folder cannot be written to")
        lock = self._locked()
        try:
            yield
        finally:
            with suppress(OSError):
                with lock:
                    self._lock.unlink()
                if self._is_new:
                    self.path.rmdir()  # if nothing came of it

    def _locked(self) -> BinaryIO:
        while True:
            file = open(self._lock, "ab", opener=system.open_removable)  # noqa: SIM115
            try:
                system.lock(file, wait=False)
            except BlockingIOError:
                file.close()
                raise FileExistsError(
                    f"{self.path}: another run is using it now; choose another --out"
                ) from None
            except OSError:  # a file system without locks
                return file
            with suppress(FileNotFoundError):  # its last holder may have just removed it
                if os.path.samestat(os.fstat(file.fileno()), self._lock.stat()):
                    return file
            file.close()

    def results(self) -> list[Path]:
        """The files that an earlier run would have left, and a new one would replace."""
        files = (self.checkpoint, self.model, self._history, *(self.path / n for n in _PICTURES))
        found = [file for file in files if file.exists()]
        try:
            self.read_settings()
        except ValueError:  # another program's file of that name
            found.append(self._settings)
        return found

    def clear(self) -> None:
        """The settings go first, so that they are never those of another run's checkpoint."""
        self._settings.unlink(missing_ok=True)
        for file in self.results():
            file.unlink()

    def read_settings(self) -> Settings | None:
        try:
            return Settings.from_json(self._settings.read_bytes())
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{self._settings}: it is damaged, or from a later cysinga") from None

    def preprocessing(self) -> dict[str, Any] | None:
        """That of the checkpoint, as plain data."""
        if not self.checkpoint.exists():
            return None
        with fileformat.opened(str(self.checkpoint)) as contents:
            return (contents.description or {}).get("preprocessing")

    def read_history(self) -> list[dict[str, Any]]:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return list(map(dict, json.loads(self._history.read_bytes())))
        return []

    def write_settings(self, settings: Settings) -> None:
        _write_json(self._settings, settings.given())

    def write_results(
        self,
        model: Model,
        history: History,
        description: Mapping[str, Any],
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        """As `Model.save`, perhaps with other `weights` than the model has now."""
        fileformat.write(self.model, weights or model._named_tensors("save"), description)
        _write_json(self._history, history)


def _write_json(path: Path, content: object) -> None:
    write_atomically(path, f"{json.dumps(content, indent=2)}\n".encode())
