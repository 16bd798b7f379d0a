"""A doctor's result: the checks, and what they were made on."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from rl_recipes import formats
from rl_recipes.base.documents import expanded, short
from rl_recipes.base.problems import refusal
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
        return not self.those("failed")

    def those(self, state: str) -> list[Check]:
        return [check for check in self.checks if check.state == state]

    def to_json(self) -> dict[str, Any]:
        return {"format_version": formats.FORMAT_VERSION, "ok": self.ok, **asdict(self)}


def find(name: str) -> Result | None:
    """By its id, its folder, or a file that holds the output of `--json`. None for anything else."""
    given = expanded(name)
    for path in (given, given / NAME, record.INDEX / name / NAME):
        if path.is_file():
            return _load(path)
    return None


def _load(path: Path) -> Result:
    fix = "Name a run, or a file that holds the output of `recipe doctor --json`."
    tree = formats.read_json(path, fix)
    with suppress(KeyError, TypeError):
        fields = {name: value for name, value in tree.items() if name not in ("format_version", "ok")}
        fields["checks"] = tuple(Check(**check) for check in tree["checks"])
        found = Result(**fields)
        texts = [
            found.recipe,
            found.target,
            *(text for check in found.checks for text in (check.name, check.figure)),
        ]
        if all(isinstance(text, str) for text in texts):
            return found
    raise refusal(short(path), "This is not a doctor's result.", fix)


def lines(checks: Iterable[Check]) -> str:
    return "\n".join(
        f"{click.style(check.state.ljust(7), fg=_COLOURS[check.state])}  {check.name:<24}  {check.figure}"
        + (f"\n{'':<35}{check.fix}" if check.fix else "")
        for check in checks
    )
