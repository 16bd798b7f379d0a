"""Secrets among a job's settings. Settings are stored, shown and sent to loggers, so they hold only names."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rl_trainer import masking

HIDDEN = "<hidden>"

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")
_DEFAULT = re.compile(r"\$\{oc\.env:\s*\w+\s*,([^}]*)\}")
_OF_A_GAME = re.compile(r"(?i)secret_(?!key|token|access)")
_WELL_KNOWN = re.compile(
    r"(?<![\w-])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{20,}|AIza[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{20,}"
    r"|xox[abp]-[\w-]{10,}|AKIA[A-Z0-9]{16}"
    r"|Bearer (?=\S*\d)[\w.+/=-]{12,}|eyJ[\w-]{8,}\.eyJ|(?i:(x-)?api-key: *[\w-]{8,}))"
    r"|://[^/@\s:]*:[^/@\s$][^/@\s]*@|(?i:[?&](api[-_]?key|key|(access_)?token)=[^&\s$]{8,})"
)
_PLACEHOLDERS = ("", "empty", "none", "null", "dummy")
"""What clients of a local server pass, as they must pass something."""
_WORD = r"(?>[A-Za-z]{0,15}\d{0,3}[A-Za-z]{0,2})"
_READABLE = re.compile(rf"(?!sk-){_WORD}([-_./ ]{_WORD})*|[<\[{{#~].*|.*[\s@].*")
"""Words, as in a column's name or a hub id, or markup, or a sentence."""
_SHORTEST = 12


def is_secret(key: str, value: Any) -> bool:
    """By its name, by its form, or because a variable that looks like a secret has this value."""
    name = key.rpartition(".")[2]
    if isinstance(value, Mapping):
        return any(is_secret(str(inner), each) for inner, each in value.items())
    if isinstance(value, list):
        return any(is_secret(key, each) for each in value)
    # `secret_word` may belong to a game, and `secret=7` too.
    is_named = masking.surely_names_a_secret(name) and not _OF_A_GAME.search(name)
    if type(value) is int:
        return is_named and len(str(value)) >= 6
    if not isinstance(value, str) or value.lower() in _PLACEHOLDERS:
        return False
    if _WELL_KNOWN.search(value):
        return True
    if "${" in value:
        return any(is_secret(key, default.strip("'\" ")) for default in _DEFAULT.findall(value))
    is_random = len(value) >= _SHORTEST and not _READABLE.fullmatch(value)
    return is_named or (is_random and (masking.may_name_a_secret(name) or masking.masked(value) != value))


def shown(key: str, value: Any) -> Any:
    return HIDDEN if is_secret(key, value) else value


def variables(settings: Mapping[str, Any]) -> Iterator[str]:
    """The variables that settings with the names of secrets read through `${oc.env:NAME}`."""
    for key, value in settings.items():
        for variable in _VARIABLE.findall(str(value)):
            is_a_key = masking.surely_names_a_secret(key.rpartition(".")[2]) or masking.may_name_a_secret(
                variable
            )
            # With a default after a comma, it need not be set.
            if is_a_key and (variable in os.environ or not re.search(rf"{variable}\s*,", str(value))):
                yield variable
