"""What is known to work, for each target of a recipe."""

from dataclasses import dataclass

from rl_recipes import fingerprint, locks
from rl_recipes.job import Job


@dataclass(frozen=True)
class Evidence:
    level: str
    stale: bool = False
    """The target has changed since the evidence was gathered."""

    def __str__(self) -> str:
        return f"{self.level} (stale)" if self.stale else self.level


def of(job: Job) -> Evidence:
    """`recipe lock` takes only a recipe that passes its checks, so a lock is the evidence for `checked`."""
    assert job.recipe and job.target
    locked = locks.locked(job.recipe.entry).get(job.target)
    return Evidence("checked", locked != fingerprint.of(job)) if locked else Evidence("none")
