"""A cluster job must be traceable to what it ran: a commit, or a commit and the stored difference from it."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from rl_recipes.base import catalog
from rl_recipes.base.problems import Problem
from rl_recipes.jobs.job import Job
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.remote_output import DIFF
from rl_trainer import masking


def problems(job: Job, plan: Plan) -> Iterator[Problem]:
    assert job.recipe
    fix = "Commit it, or pass --allow-dirty, which stores the difference with the run."
    # A wheel's recipes are fixed by the package's version and their own lock.
    in_wheel = catalog.SHIPPED.name == "shipped" and job.recipe.entry.folder.is_relative_to(catalog.SHIPPED)
    if plan.commit is None and not in_wheel:
        yield Problem(key="commit", message=f"{job.recipe} is not committed to a git repository.", fix=fix)
    elif plan.commit and (
        changed := [*_git(job, "diff", "--name-only", "HEAD").splitlines(), *_untracked(job)]
    ):
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        message = f"The repository has uncommitted changes: {', '.join(map(str, changed[:3]))}{more}."
        yield Problem(key="commit", message=message, fix=fix)


def store_diff(job: Job, plan: Plan) -> None:
    """Write the patch that gives the working tree from the plan's commit, or the recipe from nothing."""
    (plan.folder / DIFF).unlink(missing_ok=True)
    if not any(problems(job, plan)):
        return
    parts = [_git(job, "diff", "--no-ext-diff", "--no-color", "HEAD")] if plan.commit else []
    for path in _untracked(job):
        parts.append(_git(job, "diff", "--no-ext-diff", "--no-color", "--no-index", "/dev/null", str(path)))
    (plan.folder / DIFF).write_text(masking.masked("".join(parts), plan.secrets), encoding="utf-8")


def _untracked(job: Job) -> list[Path]:
    """List the recipe's own files that git does not track. Other new files cannot change the run."""
    assert job.recipe
    folder, root = job.recipe.entry.folder, _root(job)
    own = [folder / "recipe.yaml", folder / "hparams.yaml", *job.recipe.task_files.values()]
    inside = sorted({path.resolve().relative_to(root) for path in own if path.resolve().is_relative_to(root)})
    tracked = _git(job, "ls-files", "-z", "--", *map(str, inside)).split("\0")
    return [path for path in inside if path.as_posix() not in tracked and (root / path).exists()]


def _root(job: Job) -> Path:
    assert job.recipe
    folder = job.recipe.entry.folder.resolve()
    return next((each for each in folder.parents if (each / ".git").exists()), folder.parents[2])


def _git(job: Job, *arguments: str) -> str:
    """Return git's output, which is empty outside a repository."""
    command = ["git", "-C", str(_root(job)), *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
