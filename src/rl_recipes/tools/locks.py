"""Reads, verifies and writes `recipe.lock`, which holds a fingerprint for each of a recipe's targets."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from rl_recipes import checks, formats
from rl_recipes.base.catalog import Entry
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, has_errors, refuse_errors
from rl_recipes.jobs import fingerprint, selection
from rl_recipes.tools import releases
from rl_trainer.metrics import write_atomically


@dataclass(frozen=True)
class RecipeLock:
    targets: dict[str, str] = field(default_factory=dict)
    """Target -> fingerprint."""


def read(entry: Entry) -> RecipeLock:
    path, fix = entry.folder / "recipe.lock", "Delete it and run `recipe lock`."
    return formats.read(RecipeLock, path, fix) if path.exists() else RecipeLock()


def verify(entry: Entry) -> Iterator[Problem]:
    """Yield the ways in which the recipe differs from its release, or else from its lock."""
    jobs, before = selection.target_jobs(entry), read(entry).targets
    yield from (of_release := list(releases.verify(entry, jobs)))
    now = {name: fingerprint.of(job) for name, job in jobs.items()}
    stale = [name for name in now | before if now.get(name) != before.get(name)]
    if stale and not has_errors(of_release):
        message = f"The lock does not match the target(s) {', '.join(stale)}."
        yield Problem(key=str(entry), message=message, fix="Run `recipe lock`.", origin=short(entry.folder))


def write(entry: Entry) -> bool:
    """Lock a recipe that passes its checks, and return whether that changed the file."""
    jobs = selection.target_jobs(entry)
    checked = [problem for problems in checks.check_recipe(str(entry)).values() for problem in problems]
    refuse_errors([*releases.verify(entry, jobs), *dict.fromkeys(checked)])
    now = RecipeLock({name: fingerprint.of(job) for name, job in jobs.items()})
    if now == read(entry):
        return False
    write_atomically(entry.folder / "recipe.lock", formats.to_json(asdict(now)))
    return True
