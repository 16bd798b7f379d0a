"""Resolves the `${...}` references in verl's config with OmegaConf's grammar, as the trainer will.

OmegaConf's own containers would need all of verl's thousand defaults copied into them for each job, and
cannot say that a value is unknown, so the caller looks the keys up.
"""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

_ESCAPED = re.compile(r"(?<!\\)(\\\\)*\\\$\{")
_LINK = re.compile(r"\$\{[\w.]+\}|\$\{oc\.select:[\w.]+(,[\w .-]+|,\[\])?\}", re.ASCII)
"""A plain link to another key. Following it needs no OmegaConf, whose import would slow every check."""
_LAUNCH_TIME_RESOLVERS = (
    "oc.env",
    "oc.decode",
    "oc.create",
    "oc.dict.keys",
    "oc.dict.values",
    "now",
    "hydra",
)


class UnknownValue(Exception):
    """The value of a key is invalid, or depends on the machine that trains. The argument is the key."""


class InvalidReference(Exception):
    """OmegaConf would fail on a reference. The argument says why."""


def resolve(value: Any, key: str, lookup: Callable[[str], Any]) -> Any:
    """Return the value of `key` with its references replaced. `lookup` raises KeyError for an absent key."""
    if isinstance(value, list):
        return [resolve(item, key, lookup) for item in value]
    if isinstance(value, dict):
        return {name: resolve(item, key, lookup) for name, item in value.items()}
    if not isinstance(value, str) or "${" not in value:
        return value
    if _LINK.fullmatch(value) and (target := repeated_key(value, key)):
        with suppress(KeyError):
            return lookup(target)
    if _ESCAPED.search(value):
        raise InvalidReference(
            "verl resolves its config twice, so it takes even an escaped ${ for a reference."
        )

    from omegaconf.errors import OmegaConfBaseException
    from omegaconf.grammar_visitor import GrammarVisitor

    def follow_key(path: str, _: object) -> Any:
        try:
            return lookup(_absolute(path, key))
        except KeyError:
            raise InvalidReference(f"${{{path}}} refers to a key that verl's config does not have.") from None

    def call_resolver(name: str, args: tuple[Any, ...], **_: object) -> Any:
        if name in _LAUNCH_TIME_RESOLVERS:
            raise UnknownValue(key)
        if name != "oc.select":
            raise InvalidReference(f"verl has no resolver called {name}.")
        if len(args) not in (1, 2):
            raise InvalidReference("oc.select takes a key and, after a comma, a fallback.")
        try:
            return lookup(_absolute(str(args[0]), key))
        except KeyError:
            return args[1] if args[1:] else None

    try:
        with warnings.catch_warnings(action="ignore"):  # An empty argument is deprecated, and works.
            return GrammarVisitor(follow_key, call_resolver, memo=None).visit(_parse(value))
    except (OmegaConfBaseException, RecursionError, ValueError) as error:
        if value.count("${") > value.count("}"):
            raise InvalidReference("A ${ is never closed.") from None
        raise InvalidReference(
            f"OmegaConf cannot read it: {str(error).partition(' expecting')[0]}."
        ) from None


def repeated_key(value: Any, key: str) -> str | None:
    """Return the key that the value of `key` merely repeats, or None if it is anything more."""
    found = isinstance(value, str) and re.fullmatch(r"\$\{(?:oc\.select:)?([\w.]+)(?:,.*)?\}", value)
    return _absolute(found[1], key) if found else None


@cache
def _parse(text: str) -> Any:
    from omegaconf import grammar_parser

    return grammar_parser.parse(text)


def _absolute(path: str, key: str) -> str:
    """Make a relative path absolute: each leading dot goes up one section from `key`."""
    name = path.lstrip(".")
    levels_up = len(path) - len(name)
    return ".".join([*key.split(".")[:-levels_up], name]) if levels_up else name
