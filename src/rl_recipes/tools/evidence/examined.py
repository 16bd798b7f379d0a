"""Turns a doctor's result into `examined` evidence, if it is of the target and the trainer passed."""

from rl_recipes.base.problems import Problem, has_errors, refusal
from rl_recipes.images import bundle
from rl_recipes.jobs import fingerprint
from rl_recipes.jobs.job import Job
from rl_recipes.tools import evidence
from rl_recipes.tools.doctor.result import Result
from rl_recipes.tools.evidence import ran
from rl_trainer.doctor import sample

_WITH_PATHS = ("disk", "compiler", "Python.h")
"""These checks' figures name the machine's own paths, which do not belong in a repository."""


def target_of(result: Result) -> Job:
    job = ran.own_target(result.recipe, result.target)
    if result.fingerprint != fingerprint.of(job):
        message = f"The doctor did not examine {job} as the recipe has it now."
        raise refusal("fingerprint", message, "Run it on the target with no overrides.")
    return job


def add(job: Job, result: Result) -> list[Problem]:
    """Records the result unless one of the problems returned is an error."""
    problems = [
        Problem(key=each.name, message=each.figure, fix=each.fix or "") for each in result.those("failed")
    ]
    figures = {check.name: check.figure for check in result.those("passed") if check.name not in _WITH_PATHS}
    if not problems and not figures.keys() & {"checkpoint", *sample.SYNCS.values()}:
        message = "No model was trained: the doctor skipped those checks."
        problems.append(Problem(key="doctor", message=message, fix="Record a run of the target instead."))
    if result.code_hash != bundle.digest(job.code_files):
        message = "The trainer-side code has changed since this result."
        problems.append(Problem(key="code", message=message, fix="Run the doctor again."))
    if not has_errors(problems):
        names = ("fingerprint", "code_hash", "commit", "date", "launcher", "seconds")
        evidence.record_doctor(job, {name: getattr(result, name) for name in names} | {"passed": figures})
    return problems


def summary(result: Result) -> str:
    passed = len(result.those("passed"))
    return f"{result.recipe} --target {result.target} passed {passed} of the doctor's checks."
