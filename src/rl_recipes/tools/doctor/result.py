"""A doctor's result: the checks, and what they were made on."""

from dataclasses import asdict, dataclass
from typing import Any

import click

from rl_recipes import formats
from rl_recipes.base.documents import expanded
from rl_recipes.runs import record
from rl_trainer.doctor import Check

NAME = "doctor.json"
_COLOURS = {"passed": "green", "failed": "red", "skipped": None}


@dataclass(frozen=True, kw_only=True)
class Result:
    checks: tuple[Check, ...]
    id: str
    recipe: str
    target: str
    launcher: str
    fingerprint: str
    conditions_hash: str | None = None
    code_hash: str
    commit: str | None
    date: str
    seconds: int

    @property
    def ok(self) -> bool:
        return not self.with_state("failed")

    def with_state(self, state: str) -> list[Check]:
        return [check for check in self.checks if check.state == state]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": formats.FORMAT_VERSION, "ok": self.ok, **asdict(self)}


def find(name: str) -> Result | None:
    """Read the result with this id, in this folder or in this file. Return None if there is none."""
    fix = "Name a run, or a file that holds the output of `recipe doctor --json`."
    given = expanded(name)
    for path in (given, given / NAME, record.INDEX / name / NAME):
        if path.is_file():
            return formats.read(Result, path, fix)
    return None


def describe(check: Check) -> str:
    """Format a check for a terminal: one line, and a second for a failure's fix."""
    state = click.style(check.state.ljust(7), fg=_COLOURS[check.state])
    return f"{state}  {check.name:<24}  {check.figure}" + (f"\n{'':<35}{check.fix}" if check.fix else "")
