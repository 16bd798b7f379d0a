"""What is known to work, for each target of a recipe. `evidence.json` holds what goes beyond the checks.

In that file, `runs` has the targets that trained, `doctor` those whose hardware passed `recipe doctor`, and
`targets` those that were traced or compiled. A target can be in all three.

ran       turns a finished run into evidence
examined  turns a doctor's result into evidence
table     the recipe × target table in a README
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_recipes import formats
from rl_recipes.base.documents import short
from rl_recipes.base.problems import refusal
from rl_recipes.estimates import exact
from rl_recipes.estimates.usage import Usage, gib
from rl_recipes.images import bundle
from rl_recipes.jobs import fingerprint
from rl_recipes.jobs.job import Job
from rl_recipes.tools import locks
from rl_trainer.metrics import write_atomically

_FIX = "Restore it from git, or delete it and run `recipe bench --memory --accept` and `recipe evidence add`."
_SECTIONS = ("targets", "doctor", "runs")


@dataclass(frozen=True)
class Evidence:
    level: str
    stale: bool = False
    """The target, or the code that trains it, has changed since the evidence was gathered."""
    facts: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Its entry in `evidence.json`."""

    def __str__(self) -> str:
        return f"{self.level} (stale)" if self.stale else self.level


def of(job: Job) -> Evidence:
    return every(job)[0]


def every(job: Job) -> list[Evidence]:
    """Best first, and what is current before what is stale.

    `recipe lock` takes only a recipe that passes its checks, so a lock is the evidence for `checked`.
    """
    assert job.recipe and job.target
    sections, now, found = _read(job), fingerprint.of(job), []
    for section in reversed(_SECTIONS):
        if entry := sections[section].get(job.target):
            # Any of the trainer's code can alter a run, and only some of it a probe.
            code = exact.code_hash(job.framework) if section == "targets" else bundle.digest(job.code_files)
            stale = (entry.get("fingerprint"), entry.get("code_hash")) != (now, code)
            found.append(Evidence(entry["level"], stale, entry))
    if found:
        return sorted(found, key=lambda each: each.stale)
    locked = locks.locked(job.recipe.entry).get(job.target)
    return [Evidence("checked", locked != now) if locked else Evidence("none")]


def record_memory(job: Job, usage: Usage) -> None:
    """Record that the target's real step was traced or compiled, and fits."""
    subject = {"fingerprint": fingerprint.of(job), "code_hash": exact.code_hash(job.framework)}
    figures = {"peak_gib": gib(usage.peak.total), "limit_gib": usage.limit_gib}
    _write(job, "targets", {"level": usage.method, **subject, **figures})


def record_run(job: Job, facts: Mapping[str, Any]) -> None:
    _write(job, "runs", {"level": "ran", **facts})


def record_doctor(job: Job, facts: Mapping[str, Any]) -> None:
    _write(job, "doctor", {"level": "examined", **facts})


def path(job: Job) -> Path:
    assert job.recipe
    return job.recipe.entry.folder / "evidence.json"


def _write(job: Job, section: str, entry: dict[str, Any]) -> None:
    assert job.recipe and job.target
    sections = _read(job)
    sections[section][job.target] = entry
    kept = {
        name: {target: entries[target] for target in job.recipe.targets if target in entries}
        for name, entries in sections.items()
        if entries
    }
    write_atomically(path(job), formats.to_json(kept))


def _read(job: Job) -> dict[str, dict[str, dict[str, Any]]]:
    if not path(job).exists():
        return {name: {} for name in _SECTIONS}
    tree = formats.read_json(path(job), _FIX)
    sections = {name: tree.get(name, {}) for name in _SECTIONS}
    if not tree.keys() & sections.keys() or not all(map(_gives_levels, sections.values())):
        raise refusal(short(path(job)), "It does not give each target a level.", _FIX)
    return sections


def _gives_levels(section: object) -> bool:
    return isinstance(section, dict) and all(
        isinstance(entry, dict) and "level" in entry for entry in section.values()
    )
