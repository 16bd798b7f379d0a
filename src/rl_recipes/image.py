"""An image: one hash-locked set of packages, which builds a container and a local environment alike."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_recipes import catalog, formats, hashing
from rl_recipes.catalog import Entry
from rl_recipes.documents import short
from rl_recipes.hardware import Kind
from rl_recipes.problems import refusal


@dataclass(frozen=True, kw_only=True)
class Needs:
    disk_gib: int = 0
    memory_gib: int = 0
    shm_gib: int = 0
    driver: int = 0


@dataclass(frozen=True, kw_only=True)
class Image:
    entry: Entry
    framework: str
    accelerator: Kind
    python: str
    needs: Needs
    schema_path: Path

    def __str__(self) -> str:
        return str(self.entry)

    @property
    def requirements(self) -> Path:
        return self.entry.folder / "requirements.txt"

    @cached_property
    def lock_hash(self) -> str:
        return lock_hash(self._read(self.requirements), self.python)

    @cached_property
    def packages(self) -> Mapping[str, str]:
        """Locked package -> version."""
        return dict(re.findall(r"^([\w.-]+)(?:==| @ )(\S+)", self._read(self.requirements), re.MULTILINE))

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = json.loads(self._read(self.schema_path))
        return schema

    def _read(self, path: Path) -> str:
        if not path.is_file():
            raise refusal("image", f"{short(path)} is missing.", "Run `recipe lock` to generate it.")
        return path.read_text(encoding="utf-8-sig")


def lock_hash(requirements: str, python: str) -> str:
    """Covers what gets installed, and not the comments or the layout."""
    lines = (line for line in requirements.splitlines() if not line.lstrip().startswith("#"))
    return hashing.of_value([python, [word for line in lines for word in line.split() if word != "\\"]])


def load(reference: str, origin: str | None = None) -> Image:
    entry = catalog.find("image", reference, origin)
    document = formats.load(entry.folder / "image.yaml", "image")
    tree = document.tree
    twin = tree.get("schema_from")
    schema_owner = catalog.find("image", twin, document.origin("schema_from")) if twin else entry
    return Image(
        entry=entry,
        framework=tree["framework"],
        accelerator=tree["accelerator"],
        python=tree["python"],
        needs=Needs(**tree.get("needs", {})),
        schema_path=schema_owner.folder / "schema.json",
    )
