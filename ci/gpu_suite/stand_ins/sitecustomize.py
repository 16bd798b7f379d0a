"""Stand-ins for the packages that verl imports and its training engine never uses. Python runs this at start.

They can be imported, subclassed and named in annotations. Using one raises, so none can alter a result
unseen. A package that the machine has comes first.
"""

import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGES = ("ray", "datasets", "transfer_queue", "pandas", "pyarrow", "fastapi", "uvicorn")


def _undecorated(*decorated: Any, **_options: Any) -> Any:
    return decorated[0] if decorated else _undecorated


ANSWERS = {
    "ray.remote": _undecorated,
    "ray.method": _undecorated,
    "ray.is_initialized": lambda: False,
    "ray._private.utils.get_num_cpus": lambda **_: os.cpu_count(),  # The rehearsal's threads go by it.
}


def _attribute(owner: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return ANSWERS.get(f"{owner}.{name}") or Unusable(f"{owner}.{name}", (), {})


class Unusable(type):
    def __getattr__(cls, name: str) -> Any:
        return _attribute(cls.__name__, name)

    def __call__(cls, *_arguments: Any, **_options: Any) -> Any:
        raise RuntimeError(f"{cls.__name__} was called, and ci/gpu has only a stand-in for it.")


class Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _attribute(self.__name__, name)


class Finder(Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        is_ours = top in PACKAGES and (top == name or isinstance(sys.modules.get(top), Package))
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Package(spec.name)

    def exec_module(self, _module: ModuleType) -> None:
        """It has no code."""


sys.meta_path.append(Finder())
