"""Replaces the values of secrets with their names, in any text that is stored, shown or sent."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

DECLARED = "RECIPE_SECRETS"
"""The variable that tells a trainer's processes the names of the run's secrets, between commas."""

_SECRET_NAME = re.compile(
    r"((API|ACCESS|PRIVATE)_?KEYS?|SECRET|PASS(WORD|WD|PHRASE)|AUTHORIZATION"
    r"|(HF|HUB|AUTH|ACCESS|API|BEARER)_?TOKEN)(_|\d|$)"
)
_POSSIBLE_SECRET_NAME = re.compile(r"(KEYS?|TOKEN|CREDENTIALS?)(_|\d|$)|(^|_)(PAT|PASS|AUTH|DSN)$|_PWD$")
_NAME_OF_A_REFERENCE = re.compile(r"_(FILE|PATH|DIR|ENV|VAR|NAME|MODE)$")
_PASSWORD_IN_URL = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")
_SHORTEST_GUESSED, _SHORTEST_DECLARED = 8, 4


def surely_names_a_secret(name: str) -> bool:
    return _matches(_SECRET_NAME, name)


def may_name_a_secret(name: str) -> bool:
    """Return whether the name could be a secret's. That is also true of `prompt_key` and `eos_token`."""
    return _matches(_SECRET_NAME, name) or _matches(_POSSIBLE_SECRET_NAME, name)


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    name = name.upper().replace("-", "_")
    return bool(pattern.search(name)) and not _NAME_OF_A_REFERENCE.search(name)


def masks(names: Iterable[str] = ()) -> list[tuple[str, str]]:
    """Return the value and the stand-in of each named secret, and of each variable that looks like one.

    The longest come first. A log is masked by line, so a value of several lines is too.
    """
    declared = {*names, *os.environ.get(DECLARED, "").split(",")}
    found: dict[str, str] = {}
    for name, value in os.environ.items():
        if name in declared or (may_name_a_secret(name) and len(value) >= _SHORTEST_GUESSED):
            parts = [line for line in value.splitlines() if len(line.strip()) >= _SHORTEST_DECLARED]
        else:
            parts = [each for each in _PASSWORD_IN_URL.findall(value) if len(each) >= _SHORTEST_GUESSED]
        found |= dict.fromkeys(parts, f"<{name}>")
    return sorted(found.items(), key=lambda mask: -len(mask[0]))


def masked(value: Any, names: Iterable[str] = ()) -> Any:
    """Return a copy of a text, or of lists and mappings that hold texts, without the secrets' values."""
    return _masked(value, masks(names))


def _masked(value: Any, pairs: list[tuple[str, str]]) -> Any:
    if isinstance(value, Mapping):
        return {key: _masked(each, pairs) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, pairs) for each in value]
    for secret, stand_in in pairs if isinstance(value, str) else ():
        value = value.replace(secret, stand_in)
    return value
