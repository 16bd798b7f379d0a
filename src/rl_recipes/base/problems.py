"""What is wrong with an input: where, why, and how to mend it."""

import difflib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Problem:
    key: str
    message: str
    fix: str
    severity: Severity = "error"
    origin: str | None = None
    """`file:line`, or `command line`."""
    value: str | None = None
    """The offending value, as `show` writes it."""

    @property
    def heading(self) -> str:
        subject = self.key if self.value is None else f"{self.key} = {self.value}"
        return f"{self.origin}  {subject}" if self.origin else subject

    def __str__(self) -> str:
        return f"{self.heading}\n  {self.message}\n  {self.fix}"


class Refused(Exception):
    """Input that cannot be used. The command line prints the problems and exits with status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n\n".join(map(str, problems)))
        self.problems = problems


def refusal(key: str, message: str, fix: str, origin: str | None = None) -> Refused:
    return Refused(Problem(key=key, message=message, fix=fix, origin=origin))


def has_errors(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def warnings_if_forced(problems: Iterable[Problem], force: bool) -> list[Problem]:
    return [replace(problem, severity="warning") if force else problem for problem in problems]


def refuse_errors(problems: Iterable[Problem]) -> list[Problem]:
    """Raise with every problem if one is an error; otherwise return the warnings."""
    found = list(problems)
    if has_errors(found):
        raise Refused(*found)
    return found


def show(value: Any, width: int = 80) -> str:
    """Write a value as JSON for a message, cut to `width` characters."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= width else text[: width - 1] + "…"


def either(options: Iterable[object]) -> str:
    """Join the options as in `1, 2 or 7`."""
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last


def choose_from(wrong: str, choices: Iterable[str]) -> str:
    """Write the fix for an unknown name, which gives the nearest choice and then all of them."""
    names = list(choices)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(wrong, names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest and len(names) > 1 else ""
    return f"{guess}Use {either(names)}."
