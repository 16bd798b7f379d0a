"""Reads YAML files as people save them, and keeps the line of every key."""

import codecs
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from rl_recipes.base.problems import Refused, refusal
from rl_recipes.base.settings import Settings

MAX_BYTES = 128 * 1024
MAX_VALUES = 20_000
"""Counted with aliases expanded, so that a few nested aliases cannot fill the memory."""
MAX_CHARACTERS = 8 * MAX_BYTES
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    path: Path
    tree: dict[str, Any]
    lines: Mapping[str, int]
    """Dotted key -> the line that holds it."""

    def origin(self, key: str) -> str:
        """Return the `file:line` of `key`, or of its nearest parent that the file has."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{short(self.path)}:{self.lines.get(key, 1)}"

    def settings(self, *under: str) -> Settings:
        tree = self.tree
        for name in under:
            tree = tree.get(name) or {}
        return Settings.of(tree, lambda key: self.origin(".".join((*under, key))))


def expanded(path: str | Path) -> Path:
    """Expand a leading `~`. That of an unknown user stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def short(path: Path) -> str:
    """Write the path as a user in the working folder would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def decode(raw: bytes, path: Path) -> str:
    """Decode UTF-8, or the UTF-16 that Windows tools write, and drop any byte-order mark."""
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"Byte 0x{error.object[error.start]:02x} is not UTF-8."
        raise refusal(path.name, message, "Save the file as UTF-8.", f"{short(path)}:{line}") from None


def load(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        message = f"It cannot be read: {error.strerror}."
        raise refusal(short(path), message, "Create the file, or make it readable.") from None
    reader = _Reader(path)
    if len(raw) > MAX_BYTES:
        limit = f"It is larger than {MAX_BYTES // 1024} KiB, the limit for YAML."
        raise reader.refuse(1, limit, "Keep data in a data file, and settings here.")
    return Document(path, reader.read(decode(raw, path)), reader.lines)


class _Reader:
    """Builds plain values from ruamel's node graph, where lines and aliases are still visible."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.yaml = YAML(typ="safe", pure=True)
        self.lines: dict[str, int] = {}
        self.leaves: set[str] = set()
        self.values = self.characters = 0

    def refuse(self, line: int, message: str, fix: str) -> Refused:
        return refusal(self.path.name, message, fix, f"{short(self.path)}:{line}")

    def read(self, text: str) -> dict[str, Any]:
        try:
            root = self.yaml.compose(text)
        except RecursionError:
            raise self.too_deep(1) from None
        except YAMLError as error:
            raise self.malformed(error, text) from None
        tree = None if root is None else self.value(root, "", 0)
        if not isinstance(tree, dict | None):
            raise self.refuse(1, "The file is not a mapping.", "Write `key: value` lines.")
        return tree or {}

    def too_deep(self, line: int) -> Refused:
        message = f"It nests more than {MAX_DEPTH} levels deep."
        return self.refuse(line, message, "Flatten it, and remove any alias that contains itself.")

    def malformed(self, error: YAMLError, text: str) -> Refused:
        mark = getattr(error, "problem_mark", None)
        index = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        line = (text.split("\n")[index:] or [""])[0]
        if "\t" in line[: len(line) - len(line.lstrip())]:
            return self.refuse(index + 1, "This line is indented with a tab.", "Indent with spaces.")
        what = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
        fix = "Check the indentation, colons and quotes on this line and the one before."
        return self.refuse(index + 1, f"This is not valid YAML: {what}.", fix)

    def value(self, node: Node, key: str, depth: int) -> Any:
        line = node.start_mark.line + 1
        self.values += 1
        self.characters += len(node.value) if isinstance(node.value, str) else 0
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise self.refuse(
                line, f"With aliases expanded it holds more than {limit}.", "Use fewer aliases."
            )
        if depth > MAX_DEPTH:
            raise self.too_deep(line)
        tag = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and tag == "map":
            return self.mapping(node, key, depth)
        if isinstance(node, SequenceNode) and tag == "seq":
            return [self.value(item, f"{key}.{i}", depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node.value, str) and tag in ("str", "timestamp", "value"):
            return node.value
        if tag not in ("null", "bool", "int", "float"):
            raise self.refuse(line, f"The tag {tag} is not supported.", "Write a plain value.")
        try:
            return self.yaml.constructor.construct_object(node)
        except (ValueError, LookupError, YAMLError):
            raise self.refuse(line, f"This is not a valid {tag}.", "Put text in quotes.") from None

    def mapping(self, node: MappingNode, parent: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if str(name_node.tag) == f"{_TAG}merge":
                sources = value_node.value if isinstance(value_node, SequenceNode) else [value_node]
                for source in sources:
                    merged = self.merge_source(source, parent, depth) | merged
                continue
            name, line = name_node.value, name_node.start_mark.line + 1
            if not isinstance(name, str):
                raise self.refuse(line, "A key must be plain text.", "Write `key: value`.")
            key = f"{parent}.{name}" if parent else name
            # The second test finds `a.b: 1` beside `a: {b: 2}`.
            if name in own or key in self.leaves:
                message = f"{key} is set twice: here and on line {self.lines[key]}."
                raise self.refuse(line, message, "Keep one of the two.")
            self.lines[key] = line
            own[name] = self.value(value_node, key, depth + 1)
            if not isinstance(own[name], dict):
                self.leaves.add(key)
        return merged | own

    def merge_source(self, node: Node, parent: str, depth: int) -> dict[str, Any]:
        if not isinstance(node, MappingNode):
            raise self.refuse(node.start_mark.line + 1, "`<<` takes a mapping.", "Point it at one.")
        # Read under another key: setting a merged key again is an override, not a duplicate.
        source: dict[str, Any] = self.value(node, f"{parent}.<<{self.values}", depth + 1)
        return source
