"""The checks of `recipe doctor`, which run on the machines that would train. This module is their result."""

import json
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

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


def attempted(name: str, check: Callable[[], Check], fix: str) -> Check:
    """Run `check`. An exception fails it and goes to the log, so that the other checks still run."""
    try:
        return check()
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return Check(name, "failed", f"{type(error).__name__}: {first_line}", fix)


def save(checks: Iterable[Check], path: Path) -> None:
    path.write_text(json.dumps([asdict(check) for check in checks]))


def load(path: Path) -> list[Check]:
    return [Check(**fields) for fields in json.loads(path.read_bytes())]
