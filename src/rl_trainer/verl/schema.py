"""Print the JSON Schema of the installed verl's config: `python -m rl_trainer.verl.schema`.

The composed YAML gives the keys and defaults, the dataclasses give the types and the keys that the YAML
leaves out, and the tables in `schema_keys` and `schema_limits` give what only verl's code knows.
The keywords that begin with `x-` are explained in `rl_recipes.schema`.
"""

import contextlib
import dataclasses
import json
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from importlib.metadata import version
from typing import Any

from hydra import compose, initialize_config_module
from hydra.utils import get_class
from omegaconf import OmegaConf

from rl_trainer.verl import schema_keys as keys
from rl_trainer.verl import schema_limits as limits

Node = dict[str, Any]

JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
    types.NoneType: "null",
}


def generate() -> Node:
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer")
    root = section("", OmegaConf.to_container(config), OmegaConf.to_container(config, resolve=True), None)

    for pattern, extra in keys.UNDECLARED.items():
        parent, _, name = pattern.rpartition(".")
        for node in matching(root, parent):
            node.setdefault("properties", {})[name] = {"x-added": True, **extra}
    for node in matching(root, "*"):
        if {"integer", "number"} & set(kinds(node)):
            node["minimum"] = 0
    for patterns, keywords in (*keys.SHAPES, *limits.RANGES, *limits.choices()):
        for pattern in patterns.split():
            for node in matching(root, pattern):
                amend(node, keywords)
    if untyped := [key for key, node in walk(root) if not {"type", "enum"} & set(node)]:
        raise LookupError(f"Give these keys a type in schema_keys.SHAPES: {untyped}")

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"verl {version('verl')}",
        "x-retired": keys.RETIRED,
        **root,
    }


def section(key: str, written: Any, resolved: Any, owner: Any) -> Node:
    """Describe a mapping: its keys in the YAML, then the other fields of the dataclass that owns it."""
    if "_target_" in written:
        owner = get_class(written["_target_"])
    hints = typing.get_type_hints(owner) if owner else {}
    prefix = f"{key}." if key else ""

    properties = {
        name: entry(prefix + name, value, resolved[name], hints.get(name)) for name, value in written.items()
    }
    for field in dataclasses.fields(owner) if owner else ():
        child = prefix + field.name
        if field.name not in written and not any(fnmatchcase(child, unread) for unread in keys.UNREAD):
            properties[field.name] = {**added(child, field, hints[field.name]), "x-added": True}
    return {"type": "object", "additionalProperties": False, "properties": properties}


def entry(key: str, written: Any, resolved: Any, hint: Any) -> Node:
    if isinstance(written, dict) and written:
        return section(key, written, resolved, dataclass_in(hint))
    if isinstance(written, str) and isinstance(resolved, dict):
        # A link to another section, which is where its keys are set.
        return {"type": "object", "additionalProperties": False, "default": written}
    node = typed(hint) or (typed(type(resolved)) if resolved is not None else {})
    if resolved is None and "type" in node and "null" not in kinds(node):
        node["type"] = [*kinds(node), "null"]
    return node if written == "???" else {**node, "default": written}


def added(key: str, field: dataclasses.Field[Any], hint: Any) -> Node:
    if owner := dataclass_in(hint):
        return section(key, {}, {}, owner)
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return entry(key, default, default, hint)


def dataclass_in(hint: Any) -> Any:
    return next((option for option in options(hint) if dataclasses.is_dataclass(option)), None)


def options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def typed(hint: Any) -> Node:
    """The schema of a type hint; empty where the hint says nothing that JSON can."""
    node: Node = {}
    names = []
    for option in options(hint):
        base = dict if dataclasses.is_dataclass(option) else typing.get_origin(option) or option
        if base not in JSON_TYPES:
            return {}
        names.append(JSON_TYPES[base])
        if base in (list, tuple) and (members := typing.get_args(option)):
            node["items"] = typed(members[0])
            if base is tuple:
                node["minItems"] = node["maxItems"] = len(members)
    return {"type": names if len(names) > 1 else names[0], **node}


def kinds(node: Node) -> list[str]:
    kind = node.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def amend(node: Node, keywords: Node) -> None:
    """Apply a table's row. None removes a keyword, and a key that could be null still can."""
    if "enum" in keywords:
        keywords = {**keywords, "type": None, "enum": keywords["enum"] + [None] * ("null" in kinds(node))}
    for keyword, value in keywords.items():
        if value is None:
            node.pop(keyword, None)
        else:
            node[keyword] = value


def walk(node: Node, key: str = "") -> Iterator[tuple[str, Node]]:
    yield key, node
    for name, child in node.get("properties", {}).items():
        yield from walk(child, f"{key}.{name}" if key else name)


def matching(root: Node, pattern: str) -> Iterable[Node]:
    """The nodes that a pattern names. A pattern that names none is stale, which must not pass unseen."""
    nodes = [node for key, node in walk(root) if fnmatchcase(key, pattern)]
    if not nodes:
        raise LookupError(f"verl has no key like {pattern}")
    return nodes


def dump(value: Any, indent: str = "") -> str:
    """JSON with one setting a line, so that an upgrade of verl reads well as a diff."""
    line = json.dumps(value)
    is_setting = (
        isinstance(value, dict) and "properties" not in value and isinstance(value.get("type"), (str, list))
    )
    if not isinstance(value, dict) or not value or is_setting or "enum" in value:
        return line
    inner = indent + " "
    members = ",\n".join(
        f"{inner}{json.dumps(name)}: {dump(member, inner)}" for name, member in value.items()
    )
    return f"{{\n{members}\n{indent}}}"


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # verl's modules print as they load
        schema = generate()
    print(dump(schema))
