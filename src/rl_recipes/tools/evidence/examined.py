"""Turns a doctor's result into `examined` evidence, if it is of the target and the trainer passed."""

from rl_recipes.base.problems import Problem, refusal
from rl_recipes.jobs import conditions, fingerprint
from rl_recipes.jobs.job import Job
from rl_recipes.tools import evidence
from rl_recipes.tools.doctor.result import Result
from rl_recipes.tools.evidence import ran
from rl_trainer.doctor import sample

_WITH_PATHS = ("disk", "compiler", "Python.h")
"""These checks' figures name the machine's own paths, which do not belong in a repository."""


def target_of(result: Result) -> Job:
    """Return the target that the doctor examined, and refuse a result of anything else."""
    job = ran.own_target(result.recipe, result.target)
    if result.fingerprint != fingerprint.of(job):
        message = f"The doctor did not examine {job} as the recipe has it now."
        raise refusal("fingerprint", message, "Run it on the target with no overrides.")
    return job


def add(job: Job, result: Result) -> list[Problem]:
    """Record the result and return nothing, or return the problems that keep it from being evidence."""
    problems = [
        Problem(key=each.name, message=each.figure, fix=each.fix or "")
        for each in result.with_state("failed")
    ]
    figures = {
        check.name: check.figure for check in result.with_state("passed") if check.name not in _WITH_PATHS
    }
    if not problems and not figures.keys() & {"checkpoint", *sample.SYNCS.values()}:
        message = "No model was trained: the doctor skipped those checks."
        problems.append(Problem(key="doctor", message=message, fix="Record a run of the target instead."))
    if result.conditions_hash != conditions.digest(job):
        message = "This result was not made under today's effective settings and reference curve."
        problems.append(Problem(key="conditions", message=message, fix="Run the doctor again."))
    if not problems:
        names = ("fingerprint", "conditions_hash", "code_hash", "commit", "date", "launcher", "seconds")
        copied = {name: getattr(result, name) for name in names}
        evidence.record(job, evidence.DoctorEntry(level="examined", passed=figures, **copied))
    return problems


def summary(result: Result) -> str:
    passed = len(result.with_state("passed"))
    return f"{result.recipe} --target {result.target} passed {passed} of the doctor's checks."
