"""The old paths of modules that pickles name. Each is imported only when a pickle asks for it."""

import functools
import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "cysinga._autograd": "cysinga._engine.autograd",
    "cysinga._cuda": "cysinga._backends.cuda",
    "cysinga._cuda.device": "cysinga._backends.cuda.device",
    "cysinga._function": "cysinga._engine.function",
    "cysinga._graph.observer": "cysinga._engine.observer",
    "cysinga._model.encodings": "cysinga.data._encodings",
    "cysinga._model.preprocessing": "cysinga.data._preprocessing",
    "cysinga._ranks": "cysinga._distributed",
    "cysinga._ranks.buckets": "cysinga._distributed.buckets",
    "cysinga._settings": "cysinga._backends.settings",
    "cysinga._singa_states": "cysinga._model.singa_states",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, moved)
