"""`released.lock`, which freezes the fingerprints and the effective settings of released versions."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rl_recipes import checks, formats, images
from rl_recipes.base import catalog
from rl_recipes.base.catalog import Entry
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, Refused, has_errors, refuse_errors
from rl_recipes.jobs import conditions, fingerprint, recipe, selection
from rl_recipes.jobs.job import Job
from rl_trainer.metrics import write_atomically

_OWN_FILE = Path("recipes/released.lock")


@dataclass(frozen=True)
class Amendment:
    """A bug fix that changed the effective settings of a released version."""

    recipe: str
    reason: str
    changes: list[str]


@dataclass(frozen=True)
class ReleasedLock:
    recipes: dict[str, dict[str, str]] = field(default_factory=dict)
    """`NAME@vN` -> target -> fingerprint."""
    amendments: list[Amendment] = field(default_factory=list)
    settings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """`NAME@vN` -> target -> effective settings. Older runners did not record these."""


def freeze(entry: Entry) -> None:
    """Record the fingerprint and the effective settings of each target of a version that passed `verify`."""
    lock, jobs = _read(_path(entry)), selection.target_jobs(entry)
    lock.recipes[str(entry)] = {name: fingerprint.of(job) for name, job in jobs.items()}
    lock.settings[str(entry)] = {name: conditions.effective_settings(job) for name, job in jobs.items()}
    _write(_path(entry), lock)


def amend(entry: Entry, reason: str) -> list[str]:
    """Take today's effective settings for a released version, log why, and return what changed."""
    lock, jobs = _read(_path(entry)), selection.target_jobs(entry)
    refuse_errors(_edits(entry, lock, jobs))
    frozen = lock.settings.get(str(entry), {})
    if changes := _changed_settings(frozen, jobs):
        frozen |= {name: conditions.effective_settings(jobs[name]) for name in frozen}
        lock.amendments.append(Amendment(str(entry), reason, changes))
        _write(_path(entry), lock)
    return changes


def verify(entry: Entry, jobs: Mapping[str, Job]) -> Iterator[Problem]:
    """Yield what has changed in a released version. It may gain a target, and nothing else."""
    lock, origin = _read(_path(entry)), short(_path(entry))
    if edits := list(_edits(entry, lock, jobs)):
        yield from edits
        return
    frozen = lock.settings.get(str(entry), {})
    for change in _changed_settings(frozen, jobs):
        fix = (
            "Undo that change to the runner or the image, and set the new value in a new version. "
            f'If it is a bug fix that every version should get: `recipe lock {entry} --amend "REASON"`.'
        )
        yield Problem(key=str(entry), origin=origin, message=f"This version is released. {change}.", fix=fix)
    if lock.recipes.get(str(entry), {}).keys() - frozen.keys():
        message = "Its release froze only its fingerprints, so a new runner could change its settings."
        fix = f"Freeze them as they are now: `recipe lock --release {entry}`."
        yield Problem(key=str(entry), origin=origin, message=message, fix=fix, severity="warning")


def recipes_using(requirements: Path) -> list[str]:
    """Name the working folder's released recipes that have a target with this image lock."""
    users = []
    for name, frozen in _read(_OWN_FILE).recipes.items():
        with suppress(Refused):  # Its own check reports a recipe that does not load.
            targets = [each for each in recipe.load(name).targets.values() if each.name in frozen]
            if any(images.load(each.image).requirements == requirements for each in targets):
                users.append(name)
    return users


def withdrawn() -> Iterator[Problem]:
    """Yield a problem for each released version that the working folder no longer has."""
    present = {str(entry) for entry in catalog.own("recipe")}
    for name in sorted(_read(_OWN_FILE).recipes.keys() - present):
        fix = f"Bring it back: `git restore --source REV recipes/{name.replace('@', '/')}`."
        yield Problem(key=name, origin=str(_OWN_FILE), message="This released version is gone.", fix=fix)


def _edits(entry: Entry, lock: ReleasedLock, jobs: Mapping[str, Job]) -> Iterator[Problem]:
    """Yield a problem if a released target is gone or has another fingerprint."""
    now = {name: fingerprint.of(job) for name, job in jobs.items()}
    if edited := [name for name, value in lock.recipes.get(str(entry), {}).items() if now.get(name) != value]:
        valid = {name: job for name, job in jobs.items() if not has_errors(checks.check_settings(job))}
        changes = _changed_settings(lock.settings.get(str(entry), {}), valid)
        summary = f"This version is released, and the target(s) {', '.join(edited)} changed"
        old, new = short(entry.folder), short(entry.folder.with_name(f"v{int(entry.version[1:]) + 1}"))
        yield Problem(
            key=str(entry),
            origin=short(_path(entry)),
            message=". ".join([summary, *changes]) + ".",
            fix=f"Put the change in a new version: `cp -r {old} {new} && git restore {old} && recipe lock`. "
            "A change to its task or image needs a new version of that too.",
        )


def _changed_settings(frozen: Mapping[str, Mapping[str, Any]], jobs: Mapping[str, Job]) -> list[str]:
    """Describe each setting whose value is not the frozen one, once for all the targets that it affects."""
    targets = defaultdict(list)
    for name in filter(frozen.__contains__, jobs):
        before, now = frozen[name], conditions.effective_settings(jobs[name])
        for key in sorted({*before, *now}):
            old, new = (json.dumps(each[key]) if key in each else "unset" for each in (before, now))
            if old != new:
                targets[f"{key} changes from {old} to {new}"].append(name)
    return [f"On {', '.join(names)}, {change}" for change, names in targets.items()]


def _path(entry: Entry) -> Path:
    return entry.folder.parents[1] / _OWN_FILE.name


def _read(path: Path) -> ReleasedLock:
    return formats.read(ReleasedLock, path, "Restore it from git.") if path.exists() else ReleasedLock()


def _write(path: Path, lock: ReleasedLock) -> None:
    by_name = {"recipes": dict(sorted(lock.recipes.items())), "settings": dict(sorted(lock.settings.items()))}
    write_atomically(path, formats.to_json(asdict(lock) | by_name))
