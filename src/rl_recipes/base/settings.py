"""Hyperparameters under their dotted keys, each remembering where it was set."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_recipes.base import leaks
from rl_recipes.base.problems import Problem, Severity, show

COMMAND_LINE = "command line"


@dataclass(frozen=True, eq=False)
class Settings(Mapping[str, Any]):
    """A flat mapping whose values are scalars, lists or empty mappings."""

    leaves: Mapping[str, Any] = field(default_factory=dict)
    origins: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: Mapping[str, Any], origin: str | Callable[[str], str]) -> "Settings":
        """Make settings from nested mappings, dotted keys or a mix of the two."""
        leaves = dict(flatten(tree))
        return cls(leaves, {key: origin if isinstance(origin, str) else origin(key) for key in leaves})

    def __getitem__(self, key: str) -> Any:
        return self.leaves[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.leaves)

    def __len__(self) -> int:
        return len(self.leaves)

    def __or__(self, later: "Settings") -> "Settings":
        """Lay `later` over these. As in Hydra, mappings merge, and anything else replaces what was there."""
        leaves = dict(self.leaves)
        for key, value in later.items():
            children = [old for old in leaves if old.startswith(f"{key}.")]
            if value == {} and children:
                continue
            for old in children + [old for old in leaves if key.startswith(f"{old}.")]:
                del leaves[old]
            leaves[key] = value
        origins = {**self.origins, **later.origins}
        return Settings(leaves, {key: origins[key] for key in leaves})

    def without(self, *keys: str) -> "Settings":
        leaves = {key: value for key, value in self.items() if key not in keys}
        return Settings(leaves, {key: self.origins[key] for key in leaves})

    def nested(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, value in self.items():
            *parents, name = key.split(".")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = value
        return tree

    def problem(self, key: str, message: str, fix: str, severity: Severity = "error") -> Problem:
        """Make a problem with `key` that points at the line that set it."""
        value = show(leaks.shown(key, self[key])) if key in self else None
        origin = self.origins.get(key)
        return Problem(key=key, message=message, fix=fix, severity=severity, origin=origin, value=value)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
