"""What a multi-turn run's episodes.jsonl tells of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Episodes:
    completed: int
    failed: int
    """Both over the whole run, with its validations."""
    last: dict[str, Any]
    """The newest batch's line, less its transcripts."""

    def describe(self) -> str:
        last = self.last
        batch = f"{'the validation at ' * (last['split'] != 'train')}step {last['step']}"
        means = ", ".join(f"{name} {value:.3g}" for name, value in last["means"].items())
        text = f"{self.completed} completed and {self.failed} failed."
        text += f" In {batch}, {last['completed']} completed" + (
            f", with means of {means}." if means else "."
        )
        if last["failed"]:
            text += f" {last['failed']} failed, most often in {next(iter(last['causes']))}"
        return text


def of(series: Iterable[dict[str, Any]]) -> Episodes | None:
    lines = [{key: value for key, value in line.items() if key != "transcripts"} for line in series]
    if not lines:
        return None
    return Episodes(
        completed=sum(line["completed"] for line in lines),
        failed=sum(line["failed"] for line in lines),
        last=lines[-1],
    )
