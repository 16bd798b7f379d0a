"""The `${...}` references in verl's config, which OmegaConf resolves when the trainer starts."""

import re
from collections.abc import Callable
from typing import Any

from rl_recipes.base import overrides
from rl_recipes.base.problems import Refused

_OPENING = re.compile(r"(\\*)\$\{")
_AT_LAUNCH = ("oc.env", "oc.decode", "oc.create", "oc.dict.keys", "oc.dict.values", "now", "hydra")


class UnknownValue(Exception):
    """A value that cannot be had: it is invalid, or it depends on the machine that trains."""


class InvalidReference(Exception):
    """A reference that OmegaConf would fail on. The argument says why."""


def resolve(value: Any, key: str, lookup: Callable[[str], Any]) -> Any:
    """Replace the references in the value of `key`. `lookup` raises KeyError for an absent key."""
    if isinstance(value, list):
        return [resolve(item, key, lookup) for item in value]
    if isinstance(value, dict):
        return {name: resolve(item, key, lookup) for name, item in value.items()}
    if not isinstance(value, str):
        return value

    pieces: list[Any] = []
    at = 0
    while opening := _OPENING.search(value, at):
        pairs, escaped = divmod(len(opening[1]), 2)
        if escaped:
            raise InvalidReference(
                "verl resolves its config twice, so it takes even an escaped ${ for a reference."
            )
        before, at = value[at : opening.start()] + "\\" * pairs, _closing(value, opening.end())
        found = _follow(value[opening.end() : at - 1].strip(), key, lookup)
        if opening.span() == (0, 2) and at == len(value):
            return found  # a reference on its own keeps its type
        pieces += [before, found]
    return "".join(map(str, [*pieces, value[at:]]))


def link(value: Any, key: str) -> str | None:
    """The key that a value merely repeats, if it does."""
    found = isinstance(value, str) and re.fullmatch(r"\$\{(?:oc\.select:)?([\w.]+)(?:,.*)?\}", value)
    return _absolute(found[1], key) if found else None


def _closing(text: str, start: int) -> int:
    depth = 1
    for at in range(start, len(text)):
        depth += (text[at] == "{") - (text[at] == "}")
        if not depth:
            return at + 1
    raise InvalidReference("A ${ is never closed.")


def _follow(body: str, key: str, lookup: Callable[[str], Any]) -> Any:
    resolver, colon, arguments = body.partition(":")
    if not colon:
        target = _absolute(str(resolve(body, key, lookup)), key)
        try:
            return lookup(target)
        except KeyError:
            raise InvalidReference(f"${{{body}}} refers to a key that verl's config does not have.") from None
    if resolver in _AT_LAUNCH:
        raise UnknownValue(key)
    if resolver != "oc.select":
        raise InvalidReference(f"verl has no resolver called {resolver}.")

    path, comma, fallback = (part.strip() for part in arguments.partition(","))
    try:
        return lookup(_absolute(path, key))
    except KeyError:
        if not comma:
            return None
    try:
        return resolve(fallback if "${" in fallback else overrides.parse(f"_={fallback}").value, key, lookup)
    except Refused:
        raise InvalidReference(f"The fallback {fallback} cannot be read.") from None


def _absolute(path: str, key: str) -> str:
    """Each leading dot goes up one section from `key`."""
    name = path.lstrip(".")
    ups = len(path) - len(name)
    return ".".join([*key.split(".")[:-ups], name]) if ups else name
