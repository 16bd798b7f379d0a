"""What is known to work, for each target of a recipe. `evidence.json` holds what goes beyond the checks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_recipes import fingerprint, formats, locks
from rl_recipes.documents import short
from rl_recipes.job import Job
from rl_recipes.memory import exact
from rl_recipes.memory.usage import Usage, gib
from rl_recipes.problems import refusal
from rl_trainer.metrics import write_atomically

_FIX = "Restore it from git, or delete it and run `recipe bench --memory --accept`."


@dataclass(frozen=True)
class Evidence:
    level: str
    stale: bool = False
    """The target, or the code that trains it, has changed since the evidence was gathered."""

    def __str__(self) -> str:
        return f"{self.level} (stale)" if self.stale else self.level


def of(job: Job) -> Evidence:
    """`recipe lock` takes only a recipe that passes its checks, so a lock is the evidence for `checked`."""
    assert job.recipe and job.target
    if entry := _read(job).get(job.target):
        return Evidence(entry["level"], any(entry.get(name) != now for name, now in _subject(job).items()))
    locked = locks.locked(job.recipe.entry).get(job.target)
    return Evidence("checked", locked != fingerprint.of(job)) if locked else Evidence("none")


def record_memory(job: Job, usage: Usage) -> None:
    """Record that the target's real step was traced or compiled, and fits."""
    assert job.recipe and job.target
    figures = {"peak_gib": gib(usage.peak.total), "limit_gib": usage.limit_gib}
    targets = _read(job) | {job.target: {"level": usage.method, **_subject(job), **figures}}
    kept = {name: targets[name] for name in job.recipe.targets if name in targets}
    write_atomically(_path(job), formats.to_json({"targets": kept}))


def _subject(job: Job) -> dict[str, str]:
    return {"fingerprint": fingerprint.of(job), "code_hash": exact.code_hash(job.framework)}


def _path(job: Job) -> Path:
    assert job.recipe
    return job.recipe.entry.folder / "evidence.json"


def _read(job: Job) -> dict[str, dict[str, Any]]:
    path = _path(job)
    targets = formats.read_json(path, _FIX).get("targets") if path.exists() else {}
    if not isinstance(targets, dict) or not all(
        isinstance(each, dict) and "level" in each for each in targets.values()
    ):
        raise refusal(short(path), "It does not give each target a level.", _FIX)
    return targets
