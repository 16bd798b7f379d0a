"""Divides an image's lock among the layers that its image.yaml names."""

import fnmatch
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rl_recipes.images import Image, requirements

LIMIT_GIB = 4
"""A layer is pulled, and retried, in one piece, and registries refuse or time out on much larger ones."""


def locks(image: Image) -> dict[str, str]:
    """Map each path in the build context to one layer's part of the lock, from the lowest layer up.

    A package goes to the first layer that names it. A part has no comments and a fixed order, so two locks
    that pin the same files give the same bytes, and the engine reuses the layer. The packages that are in no
    part are installed last, from the whole lock.
    """
    if not image.layers:
        return {}
    # Building one may need git or a compiler, and the system packages lie above these layers.
    built = {requirements.normalised(name) for name in from_source(image)}
    left = {name: lines for name, lines in _pins(image.lock, image.requirements).items() if name not in built}
    parts = {}
    for layer, patterns in image.layers.items():
        if names := {name for pattern in patterns for name in fnmatch.filter(left, pattern)}:
            parts[f"layers/{layer}.txt"] = "".join(sorted(left.pop(name) for name in names))
    return parts


def from_source(image: Image) -> list[str]:
    """List the packages that a build may compile: those in image.yaml, and URLs that are no wheel."""
    urls = {name: pin for name, pin in image.packages.items() if "://" in pin}
    unbuilt = [name for name, url in urls.items() if not re.search(r"\.whl($|[#?])", url)]
    return sorted({*image.source_packages, *unbuilt})


@cache  # The build graph asks for every image's layers several times.
def _pins(lock: str, path: Path) -> Mapping[str, str]:
    """Map each package to its lines. A lock that is kept by hand may pin one package for each marker."""
    pins: dict[str, str] = {}
    for each in requirements.parse(lock, path):
        pins[each.name] = pins.get(each.name, "") + " \\\n    ".join([each.text, *each.hashes]) + "\n"
    return pins
