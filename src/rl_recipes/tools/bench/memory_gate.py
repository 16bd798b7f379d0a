"""The OOM gate: each accelerator target's exact figures against its committed baseline."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rl_recipes import checks, formats
from rl_recipes.base import catalog
from rl_recipes.base.problems import Problem, refusal, refuse_errors
from rl_recipes.estimates import exact, verdict
from rl_recipes.estimates.exact import Reading
from rl_recipes.estimates.memory import Unmodelled
from rl_recipes.estimates.usage import GIB, Usage
from rl_recipes.jobs import fingerprint, recipe, selection
from rl_recipes.jobs.job import Job
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools import evidence

GROWTH = 0.01
_ACCEPT = "`recipe bench --memory --accept`"


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """A target's accepted memory figures, as benchmarks/baselines keeps them."""

    fingerprint: str = ""
    code_hash: str = ""
    phases: dict[str, int]
    """Each phase's bytes of tensors, without the allowance for overhead."""
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class Outcome:
    job: Job
    problems: list[Problem]
    baseline: Baseline | None
    reading: Reading | None = None
    usage: Usage | None = None
    """None if the job is outside the exact method's reach."""


def jobs(chosen: Selection) -> list[Job]:
    """Return the accelerator targets of the named recipe, or of all in ./recipes, or the one named target."""
    if chosen.name is None and chosen != Selection():
        raise refusal("recipe", "No recipe is named.", "`recipe list` shows them.")
    if chosen.target or chosen.hardware:
        return [selection.resolve(chosen)]
    names = [chosen.name] if chosen.name else list(map(str, catalog.own("recipe")))
    if not names:
        fix = "Run this beside that folder, or name one."
        raise refusal("recipe", "There is no recipe in ./recipes.", fix)
    targets = [(each, target) for each in map(recipe.load, names) for target in each.targets.values()]
    return [selection.of_target(*pair, chosen) for pair in targets if pair[1].hardware.kind != "cpu"]


def baseline_path(job: Job) -> Path:
    assert job.recipe
    entry = job.recipe.entry
    return (
        entry.folder.parents[2] / "benchmarks/baselines" / entry.name / entry.version / f"{job.target}.json"
    )


def baseline(job: Job) -> Baseline | None:
    if job.recipe is None or not (path := baseline_path(job)).exists():
        return None
    return formats.read(Baseline, path, f"Restore it from git, or delete it and run {_ACCEPT}.")


def judge(job: Job, *, fresh: bool = False) -> Outcome:
    """Measure a job's memory, and report any phase that is over the limit or has outgrown its baseline."""
    outcome = _measure(job, fresh)
    return replace(outcome, problems=[*outcome.problems, *_growth(outcome)])


def accept(job: Job, *, fresh: bool = False) -> Outcome:
    """Make today's figures the baseline, and the target's evidence, unless they are over the limit."""
    outcome = _measure(job, fresh)
    if outcome.usage and outcome.reading and not outcome.problems:
        accepted = Baseline(
            fingerprint=fingerprint.of(job),
            code_hash=exact.code_hash(job.framework),
            phases={phase.name: round(phase.tensors) for phase in outcome.usage.phases},
            reading=outcome.reading,
        )
        formats.write(baseline_path(job), asdict(accepted))
        evidence.record_memory(job, outcome.usage)
    return outcome


def _measure(job: Job, fresh: bool) -> Outcome:
    refuse_errors(checks.check_settings(job))
    before = baseline(job)
    try:
        reading = exact.run_probe(job, before.reading if before else None, fresh=fresh)
        usage = exact.usage(job, reading)
    except Unmodelled as reason:
        problem = _problem(job, f"It has no exact figures. {reason}", "Undo that, or do without a baseline.")
        return Outcome(
            job=job, baseline=before, problems=[problem if before else replace(problem, severity="warning")]
        )
    fix = "`recipe fit` finds settings that fit."
    over = [_problem(job, verdict.explain(job, phase, "at the limits"), fix) for phase in usage.failing()]
    return Outcome(job=job, baseline=before, reading=reading, usage=usage, problems=over)


def _growth(outcome: Outcome) -> Iterator[Problem]:
    if outcome.usage is None:
        return
    if outcome.baseline is None:
        yield _problem(outcome.job, "It has no baseline.", f"Run {_ACCEPT}, and commit what that writes.")
        return
    for phase in outcome.usage.phases:
        before = outcome.baseline.phases.get(phase.name, 0)
        if phase.tensors > before * (1 + GROWTH):
            change = (
                f"grew by {phase.tensors / before - 1:.1%}, from {before / GIB:.2f} to"
                if before
                else "is new:"
            )
            message = f"The {phase.name} phase {change} {phase.tensors / GIB:.2f} GiB of tensors."
            yield _problem(outcome.job, message, f"If that is meant, put it in the recipe and run {_ACCEPT}.")


def _problem(job: Job, message: str, fix: str) -> Problem:
    return Problem(key="memory", origin=str(job), message=message, fix=fix)
