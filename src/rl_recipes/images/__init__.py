"""An image: one hash-locked set of packages, which builds a container and a local environment alike.

This module only reads an image's files. Its siblings generate them, and build and push the container.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from rl_recipes import formats
from rl_recipes.base import catalog, hashing
from rl_recipes.base.catalog import Entry
from rl_recipes.base.documents import short
from rl_recipes.base.hardware import Kind
from rl_recipes.base.problems import refusal
from rl_recipes.images import cuda_home, requirements

PREFIX = "/opt/venv"
"""The folder of the locked packages' environment in a container."""

_BUILD_KEYS = frozenset(
    ["base", "system", "source_packages", "overrides", "environment", "layers", "cuda_toolkit", "rdma"]
)


@dataclass(frozen=True, kw_only=True)
class Needs:
    disk_gib: int = 0
    memory_gib: int = 0
    shm_gib: int = 0
    driver: int = 0


@dataclass(frozen=True, kw_only=True)
class Container:
    """What a container needs besides the lock."""

    base: str | None
    snapshot: str | None
    system_packages: tuple[str, ...]
    source_packages: tuple[str, ...]
    imports: tuple[str, ...]
    environment: Mapping[str, str]
    layers: Mapping[str, Sequence[str]]
    """A layer's name -> patterns for the names of its packages, from the lowest layer up."""
    cuda_toolkit: bool
    rdma: bool


@dataclass(frozen=True, kw_only=True)
class Image:
    entry: Entry
    lineage: tuple[Path, ...]
    """The folders of the images that it extends, and last its own."""
    description: str
    framework: str
    accelerator: Kind
    python: str
    needs: Needs
    overrides: tuple[str, ...]
    """Versions that the lock takes whatever its packages ask for."""
    schema_path: Path
    container: Container
    prebuilt: str | None
    """A container that was built elsewhere, by digest."""

    def __str__(self) -> str:
        return str(self.entry)

    @property
    def requirements(self) -> Path:
        """The lock. An image that adds no requirement shares that of the image it extends."""
        owners = [folder for folder in self.lineage if (folder / requirements.WANTED).exists()]
        return (owners or self.lineage)[-1] / requirements.LOCKED

    @cached_property
    def lock(self) -> str:
        return self._read(self.requirements)

    @cached_property
    def lock_hash(self) -> str:
        return (
            hashing.of_value(self.prebuilt.partition("@")[2])
            if self.prebuilt
            else lock_hash(self.lock, self.python)
        )

    @cached_property
    def packages(self) -> Mapping[str, str]:
        """Locked package -> version."""
        return dict(re.findall(r"^([\w.-]+)(?:==| @ )(\S+)", self.lock, re.MULTILINE))

    @cached_property
    def schema(self) -> dict[str, Any]:
        try:
            schema: dict[str, Any] = json.loads(self._read(self.schema_path))
        except ValueError as error:
            message = f"{short(self.schema_path)} is not JSON: {error}."
            raise refusal("image", message, "Run `recipe lock` to generate it.") from None
        return schema

    def _read(self, path: Path) -> str:
        if not path.is_file():
            raise refusal("image", f"{short(path)} is missing.", "Run `recipe lock` to generate it.")
        return path.read_text(encoding="utf-8-sig")


@cache  # Many targets share a lock of some thousand lines.
def lock_hash(requirements: str, python: str) -> str:
    """Covers what gets installed, and not the comments or the layout."""
    lines = (line for line in requirements.splitlines() if not line.lstrip().startswith("#"))
    return hashing.of_value([python, [word for line in lines for word in line.split() if word != "\\"]])


def load(reference: str, origin: str | None = None) -> Image:
    entry = catalog.find("image", reference, origin)
    lineage, tree = _read(entry, ())
    system = tree.get("system", {})
    toolkit = {"CUDA_HOME": f"{PREFIX}/{cuda_home.FOLDER}"} if tree.get("cuda_toolkit") else {}
    return Image(
        entry=entry,
        lineage=lineage,
        description=tree.get("description", ""),
        framework=tree["framework"],
        accelerator=tree["accelerator"],
        python=tree["python"],
        needs=Needs(**tree.get("needs", {})),
        overrides=tuple(tree.get("overrides", ())),
        schema_path=tree["schema_from"] / "schema.json",
        prebuilt=tree.get("prebuilt"),
        container=Container(
            base=tree.get("base"),
            snapshot=system.get("snapshot"),
            system_packages=tuple(sorted({*system.get("packages", ())})),
            source_packages=tuple(tree.get("source_packages", ())),
            imports=tuple(tree.get("imports", ())),
            environment=toolkit | tree.get("environment", {}),
            layers=tree.get("layers", {}),
            cuda_toolkit=tree.get("cuda_toolkit", False),
            rdma=tree.get("rdma", False),
        ),
    )


def _read(entry: Entry, heirs: tuple[Entry, ...]) -> tuple[tuple[Path, ...], dict[str, Any]]:
    """The image's lineage, and its image.yaml laid over that of the image it extends."""
    document = formats.load(entry.folder / "image.yaml", "image")
    own = dict(document.tree)
    lineage: tuple[Path, ...] = ()
    inherited: dict[str, Any] = {}
    if "extends" in own:
        parent = catalog.find("image", own["extends"], document.origin("extends"))
        if parent in (*heirs, entry):
            raise refusal(
                "extends", f"{entry} extends itself.", "Name another image.", document.origin("extends")
            )
        lineage, inherited = _read(parent, (*heirs, entry))
    if "schema_from" in own:
        own["schema_from"] = catalog.find("image", own["schema_from"], document.origin("schema_from")).folder
    elif not lineage or requirements.replaces(entry.folder, lineage):
        # Another version or a fork of the framework may have other settings.
        own["schema_from"] = entry.folder
    tree = _merge(inherited, own)
    for key in ("framework", "accelerator", "python"):
        if key not in tree:
            fix = "Add it, or name an image to add to, as in `extends: verl-cuda@v2`."
            raise refusal(key, "It is missing.", fix, document.origin(key))
    if "prebuilt" in tree:
        added = own.keys() & _BUILD_KEYS
        if added or not lineage or (entry.folder / requirements.WANTED).exists():
            fix = "Give only `prebuilt` and `extends`, the image that it is like, and no requirements.in."
            raise refusal("prebuilt", "A prebuilt image is used as it is.", fix, document.origin("prebuilt"))
    return (*lineage, entry.folder), tree


def _merge(inherited: Any, own: Any) -> Any:
    """Mappings merge, lists add up, and anything else replaces what was there."""
    if isinstance(inherited, dict) and isinstance(own, dict):
        return inherited | {key: _merge(inherited.get(key), value) for key, value in own.items()}
    return [*inherited, *own] if isinstance(inherited, list) else own
