"""An image's variables, which are written for its container, as a run outside one gets them."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from rl_recipes.images import PREFIX

_SEARCH_PATHS = ("LIBRARY_PATH", "INCLUDE_PATH", "CPATH", "PKG_CONFIG_PATH")
"""The endings of variables that list folders. A launcher sets PATH and PYTHONPATH itself."""


def on_this_machine(declared: Mapping[str, str], environment: Path) -> dict[str, str]:
    """Return this process's variables with the image's added, for a program in its local `environment`.

    A value of the caller's own stays, and a search path gains the image's folders after the caller's. But a
    path among the locked packages wins, as `PATH` does: another CUDA_HOME would replace the locked compiler.
    Any other path is left out unless it exists here.
    """
    variables = dict(os.environ)
    for name, value in declared.items():
        if not value.startswith("/"):
            variables.setdefault(name, value)
            continue
        locked = _locked_paths(value, environment)
        others = [path for path in value.split(":") if not _is_locked(path) and os.access(path, os.F_OK)]
        own = [variables[name]] if variables.get(name) else []
        is_search_path = name.endswith(_SEARCH_PATHS)
        if paths := [*locked, *own, *others] if is_search_path else (locked or own or others):
            variables[name] = ":".join(paths)
    return variables


def on_a_node(declared: Mapping[str, str], environment: Path) -> dict[str, str]:
    """Return the variables that hold on any machine with this `environment`: no path outside that."""
    variables = {}
    for name, value in declared.items():
        if not value.startswith("/"):
            variables[name] = value
        elif locked := _locked_paths(value, environment):
            variables[name] = ":".join(locked)
    return variables


def _locked_paths(value: str, environment: Path) -> list[str]:
    paths = filter(_is_locked, value.split(":"))
    return [str(environment / PurePosixPath(path).relative_to(PREFIX)) for path in paths]


def _is_locked(path: str) -> bool:
    return PurePosixPath(path).is_relative_to(PREFIX)
