"""Turns the instant estimate of a job's memory into the problems that `check` and every launch report."""

from collections.abc import Iterable
from dataclasses import replace

from rl_recipes.base.problems import Problem
from rl_recipes.estimates import memory
from rl_recipes.estimates.memory import Unmodelled
from rl_recipes.estimates.usage import GIB, Phase, Usage
from rl_recipes.jobs.job import Job

_FIX = "`recipe fit`, given the same arguments, finds settings or hardware that fit."


def estimate(job: Job, *, shortest: bool = False) -> Usage:
    memory.require_accelerator(job)
    return memory.load(job.framework).estimate(job, shortest=shortest)


def problems(job: Job) -> list[Problem]:
    """Warn if a valid job may run out of memory, and give an error if no data could make it fit."""
    if job.hardware.kind == "cpu" or job.model.shape is None:  # The rules report a shape that is unknown.
        return []
    try:
        longest = estimate(job)
        failing = longest.failing()
        shortest = estimate(job, shortest=True) if failing else None
    except Unmodelled as reason:
        message, fix = f"Memory is not estimated. {reason}", "Watch the first steps of the run."
        return [Problem(key="memory", message=message, fix=fix, severity="warning")]
    if shortest is None:
        return []
    limit = shortest.limit_gib * GIB
    if certain := [each for each in shortest.failing() if each.refusal or each.tensors > limit]:
        message = explain(job, certain[0], "even with the shortest responses", overhead=False)
        return [Problem(key="memory", message=message, fix=f"{_FIX} To launch all the same, pass --force.")]
    message = explain(job, failing[0], "with sequences at their limits")
    return [Problem(key="memory", message=message, fix=_FIX, severity="warning")]


def with_memory_as_warning(found: Iterable[Problem]) -> list[Problem]:
    return [replace(each, severity="warning") if each.key == "memory" else each for each in found]


def explain(job: Job, phase: Phase, when: str, *, overhead: bool = True) -> str:
    """Say why a phase does not fit, with the sum of its larger parts."""
    if phase.refusal:
        return f"The {phase.name} phase runs out of memory. {phase.refusal}"
    parts = {part: size for part, size in phase.parts.items() if overhead or part != "overhead"}
    largest = sorted(parts.items(), key=lambda item: -item[1])
    terms = " + ".join(
        f"{size / GIB:.1f} {part.replace('kv_', 'KV ')}" for part, size in largest if size > GIB / 20
    )
    device = job.hardware.device
    return (
        f"The {phase.name} phase needs {sum(parts.values()) / GIB:.1f} GiB {when} ({terms}), "
        f"and one {device.name} has {device.memory_gib}."
    )
