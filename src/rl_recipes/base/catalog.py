"""Finds versioned recipes, tasks and images: in the working folder first, then among the shipped ones."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rl_recipes.base.problems import choose_from, refusal

Kind = Literal["recipe", "task", "image"]
_FOLDERS: dict[Kind, str] = {"recipe": "recipes", "task": "recipes/_tasks", "image": "images"}

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
"""Holds `recipes` and `images`: inside the package when installed from a wheel, else the checkout."""


@dataclass(frozen=True)
class Entry:
    name: str
    version: str
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def is_local(self) -> bool:
        """Whether it belongs to the repository in the working folder, which may write to it."""
        return any(self.folder.parent.parent == Path.cwd() / folder for folder in _FOLDERS.values())

    @property
    def is_shipped(self) -> bool:
        """Whether the runner ships this version. In a clone, `folder` is the clone's copy of it."""
        return any((SHIPPED / folder / self.name / self.version).is_dir() for folder in _FOLDERS.values())


def entries(kind: Kind) -> list[Entry]:
    """List every version of one kind, by name and then from oldest to newest."""
    found = {
        (folder.parent.name, int(folder.name[1:])): Entry(folder.parent.name, folder.name, folder)
        for root in (SHIPPED, Path.cwd())
        for folder in (root / _FOLDERS[kind]).glob("[!_.]*/v*/")
        if re.fullmatch(r"v[1-9]\d*", folder.name)
    }
    return [found[key] for key in sorted(found)]


def own(kind: Kind) -> list[Entry]:
    """List the versions of one kind that are in the working folder."""
    return [entry for entry in entries(kind) if entry.is_local]


def own_or_shipped() -> list[Entry]:
    """List the working folder's recipes, or the shipped ones if it has none."""
    return own("recipe") or entries("recipe")


def find(kind: Kind, reference: str, origin: str | None = None) -> Entry:
    """Find `NAME@vN`, or the newest version of `NAME`, and refuse any other reference."""
    name, _, version = reference.partition("@")
    everything = entries(kind)
    versions = {entry.version: entry for entry in everything if entry.name == name}
    if not versions:
        names = dict.fromkeys(entry.name for entry in everything)
        raise refusal(kind, f"There is no {kind} called {name}.", choose_from(name, names), origin)
    if version and version not in versions:
        raise refusal(kind, f"{name} has no version {version}.", choose_from(version, versions), origin)
    return versions[version or list(versions)[-1]]
