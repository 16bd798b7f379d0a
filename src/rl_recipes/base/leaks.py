"""Finds secrets among a job's settings, which are stored, shown and sent to loggers."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rl_trainer import masking

HIDDEN = "<hidden>"

_VARIABLE = re.compile(r"\$\{oc\.env:\s*(?P<name>\w+)\s*(?=,(?P<default>[^}]*)|)")
"""Looser than OmegaConf's grammar, as a secret in a reference that does not parse must stay hidden too."""
_GAME_SECRET = re.compile(r"(?i)secret_(?!key|token|access)")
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
_SHORTEST_SECRET = 12


def is_secret(key: str, value: Any) -> bool:
    """Tell whether a value is a secret: by its key, by its form, or as a secret variable holds the same."""
    name = key.rpartition(".")[2]
    if isinstance(value, Mapping):
        return any(is_secret(str(inner), each) for inner, each in value.items())
    if isinstance(value, list):
        return any(is_secret(key, each) for each in value)
    # `secret_word` may belong to a game, and `secret=7` too.
    has_secret_name = masking.surely_names_a_secret(name) and not _GAME_SECRET.search(name)
    if type(value) is int:
        return has_secret_name and len(str(value)) >= 6
    if not isinstance(value, str) or value.lower() in _PLACEHOLDERS:
        return False
    if _WELL_KNOWN.search(value):
        return True
    if "${" in value:
        return any(is_secret(key, default.strip("'\" ")) for _, default in _VARIABLE.findall(value))
    is_random = len(value) >= _SHORTEST_SECRET and not _READABLE.fullmatch(value)
    return has_secret_name or (
        is_random and (masking.may_name_a_secret(name) or masking.masked(value) != value)
    )


def shown(key: str, value: Any) -> Any:
    """Return the value as it may be printed, which for a secret is a placeholder."""
    return HIDDEN if is_secret(key, value) else value


def variables(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the environment variables from which the settings read secrets, with `${oc.env:NAME}`."""
    for key, value in settings.items():
        is_secret_key = masking.surely_names_a_secret(key.rpartition(".")[2])
        for found in _VARIABLE.finditer(str(value)):
            is_needed = found["default"] is None or found["name"] in os.environ
            if is_needed and (is_secret_key or masking.may_name_a_secret(found["name"])):
                yield found["name"]
