"""A summary of a multi-turn run's episodes.jsonl."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_trainer import metrics


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """The counts are over the whole run, with its validations."""

    completed: int
    failed: int
    last: dict[str, Any]
    """The newest batch's line, without its transcripts."""

    def __str__(self) -> str:
        last = self.last
        batch = f"{'the validation at ' * (last['split'] != 'train')}step {last['step']}"
        means = ", ".join(f"{name} {value:.3g}" for name, value in last["means"].items())
        text = (
            f"{self.completed} completed and {self.failed} failed. In {batch}, {last['completed']} completed"
        )
        text += f", with means of {means}." if means else "."
        if last["failed"]:
            text += f" {last['failed']} failed, most often in {next(iter(last['causes']))}"
        return text


def read(folder: Path) -> Episodes | None:
    """Summarise the episodes of the run in `folder`, or return None if it has logged none."""
    completed, failed, last = 0, 0, None
    for last in metrics.read(folder / metrics.EPISODES):
        last.pop("transcripts", None)
        completed, failed = completed + last["completed"], failed + last["failed"]
    return Episodes(completed=completed, failed=failed, last=last) if last else None
