"""The checks of `recipe doctor`, which run on the machines that would train. This module is their result.

Each framework's own checks are in its `doctor` package, whose `main.examine(request)` yields all of them.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

REQUEST = "inputs/doctor.json"
LOG_PREFIX = "doctor: "
"""Begins each line of the log that holds a check, since every launcher brings the log back."""
READ_THE_LOG = "The trainer would fail alike. The log has the whole error."

State = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    figure: str
    """What was measured, or why the check was skipped."""
    fix: str | None = None
    """What to do about a failure."""


def judged(name: str, holds: bool, figure: str, fix: str) -> Check:
    return Check(name, "passed", figure) if holds else Check(name, "failed", figure, fix)


def skipped(name: str, reason: str) -> Check:
    return Check(name, "skipped", reason)


def attempted(name: str, check: Callable[..., Check], *arguments: object, fix: str = READ_THE_LOG) -> Check:
    """Call `check`. An exception fails it and goes to the log, so that the other checks still run."""
    try:
        return check(*arguments)
    except Exception as error:
        return Check(name, "failed", log_error(error), fix)


def log_error(error: Exception) -> str:
    """Print the error's traceback, and return its type and first line."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def worst_of_nodes(by_node: Sequence[Sequence[Check]]) -> list[Check]:
    """Return one check of each name: that of the first node where it failed, or else the first node's."""
    merged: dict[str, Check] = {}
    for node, checks in enumerate(by_node):
        for check in checks:
            known = merged.setdefault(check.name, check)
            if check.state == "failed" and len(by_node) > 1 and (known is check or known.state != "failed"):
                merged[check.name] = replace(check, figure=f"Node {node}: {check.figure}")
    return list(merged.values())
