"""The build graph of the working folder: files -> images -> recipes -> benchmarks.

Each node declares its files and the nodes that it needs. Its fingerprint covers what those files mean to it,
so a comment, or a change to another target in the same file, leaves it as it was.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rl_recipes.base import hashing


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    kind: Literal["image", "target", "benchmark", "part"]
    """A part is something that the others share, and is never reported."""
    name: str
    files: tuple[Path, ...]
    content: Any
    """What it takes from its files, as JSON."""
    needs: tuple["Node", ...] = ()

    @property
    def label(self) -> str:
        return f"{self.kind}/{self.name}"

    @cached_property
    def fingerprint(self) -> str:
        return hashing.of_value([self.content, [node.fingerprint for node in self.needs]])

    @cached_property
    def inputs(self) -> frozenset[Path]:
        """Its own files, and those of all that it needs."""
        return frozenset(self.files).union(*(node.inputs for node in self.needs))


def changed(nodes: Iterable[Node], before: Mapping[str, str]) -> Iterator[Node]:
    """Yield the nodes that are new, or whose fingerprint is not what `before` has under their label."""
    return (node for node in nodes if before.get(node.label) != node.fingerprint)


def depending_on(nodes: Sequence[Node], paths: Iterable[Path]) -> Iterator[Node]:
    """Yield the nodes that some edit to these files or folders could change."""
    declared = frozenset[Path]().union(*(node.inputs for node in nodes))
    touched: set[Path] = set()
    for path in paths:
        if path.is_file():
            touched.add(path)
        elif path.suffix == ".py":  # A module that is deleted or yet to be written counts as one beside it.
            touched.update(file for file in declared if (file.parent, file.suffix) == (path.parent, ".py"))
        else:
            touched.update(file for file in declared if file.is_relative_to(path))
    return (node for node in nodes if node.inputs & touched)
