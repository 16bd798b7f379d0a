"""What became of a run's job, from the engine's word and from what the nodes left. It changes neither."""

import signal
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from rl_recipes import launchers
from rl_recipes.base import console
from rl_recipes.base.problems import Refused
from rl_recipes.formats.site import Site
from rl_recipes.launchers import cluster
from rl_recipes.launchers.cluster import Seen
from rl_recipes.runs import causes, record, remote_output, signs
from rl_recipes.runs.causes import Cause, Exit
from rl_recipes.runs.record import Attempt, Record, State
from rl_trainer import masking, remote, supervise
from rl_trainer.durable import Store

GIVEN_UP = "given up"
"""In the note that cancels a job, if its cluster could not be reached."""

_SUBMITTING_S = 60
_ENGINE_LINES = 12


def is_live(found: Record) -> bool:
    return found.state == "running" and open_attempt(found) is not None


def observe(found: Record) -> Record:
    """The run as it is now. This writes nothing to the output."""
    if found.state == "running" and not open_attempt(found) and not record.is_claimed(found.folder):
        return replace(found, state="interrupted")
    if not is_live(found):
        return found
    try:
        seen = look(found)
    except Refused as refused:
        console.report(replace(problem, severity="warning") for problem in refused.problems)
        seen = None
    if seen and seen.state == "waiting":
        console.say(waiting(found, seen))
    with remote_output.connect(found.plan) as store:
        remote_output.pull(store, found)
        found = replace(found, checkpoint=store.newest())
        # While a runner follows it, an ended attempt may be about to be tried again.
        if record.is_claimed(found.folder) or seen is None or seen.is_live:
            return found
        return ended(store, found, seen)


def ended(store: Store, current: Record, seen: Seen) -> Record:
    """The record of a run whose job is over, by what the nodes left and what the engine says."""
    attempt, left = current.attempts[-1], store.read(note(current, remote.REPORT))
    process = supervise.Report(**left) if left else supervise.Report()
    state: State = "failed"
    cause = None
    if process.exit_code == 0:
        cause = causes.shortfall(current.folder, store.newest())
        state = "failed" if cause else "succeeded"
    elif seen.state == "stopped" or store.read(note(current, remote.CANCELLED)):
        state = "cancelled"
    elif failure := store.read(note(current, remote.FAILURE)):
        cause = Cause(**failure)
    elif seen.state == "absent" and (process.exit_code or -1) < 0:
        cause = Cause(kind="other", message="The cluster no longer has the job.", fix=signs.RESUME)
    elif left is None:
        cause = _never_started(current, seen)
    else:
        exit = Exit(process.exit_code or -signal.SIGKILL, process.oom_killed or seen.oom_killed)
        cause = causes.explain(current.folder / supervise.LOG, attempt.log_offset, exit)
        if cause.kind == "preempted":
            cause = replace(cause, message="The job lost a node, or was preempted.")
    attempt = replace(
        attempt,
        ended=record.now(),
        exit_code=process.exit_code,
        peak_host_memory_gib=process.peak_memory_gib or None,
        cause=cause,
    )
    attempts = (*current.attempts[:-1], attempt)
    return replace(current, state=state, cause=cause, attempts=attempts, checkpoint=store.newest())


def _never_started(current: Record, seen: Seen) -> Cause:
    launcher, site, job = locate(current)
    lines = seen.message.strip().splitlines()
    with suppress(Refused):
        lines = lines[:1] + (launcher.logs(site, job).strip().splitlines() or lines[1:])[-_ENGINE_LINES:]
    message = "\n    ".join([f"The job {job} ended before its first node reached the output.", *lines])
    fix = "Check the image, and that the nodes can read and write the output."
    return Cause(kind="other", message=masking.masked(message, current.plan.secrets), fix=fix)


def open_attempt(run: Record) -> Attempt | None:
    last = run.attempts[-1] if run.attempts else None
    return last if last and not last.ended and last.launcher in launchers.CLUSTERS else None


def locate(run: Record) -> tuple[cluster.Cluster, Site, str]:
    attempt = run.attempts[-1]
    return cluster.load(attempt.launcher), Site.from_json(attempt.handle["site"]), attempt.handle["job"]


def look(run: Record) -> Seen:
    """The engine's word on the last job, or the output's where the engine has none."""
    launcher, site, job = locate(run)

    def read(name: str) -> Any:
        with remote_output.connect(run.plan) as store:
            return store.read(note(run, name))

    try:
        seen = launcher.status(site, job)
    except Refused:
        if (read(remote.REPORT) or {}).get("exit_code") == 0 or read(remote.CANCELLED) == GIVEN_UP:
            return Seen("absent")
        raise
    age = datetime.now(UTC) - datetime.fromisoformat(run.attempts[-1].started)
    is_new = seen.state == "absent" and age.total_seconds() < _SUBMITTING_S
    if is_new and not read(remote.CANCELLED) and not read(remote.REPORT):
        return Seen("waiting", "it is being submitted")  # Its record is written first.
    return seen


def note(run: Record, name: str) -> str:
    return remote.job_file(run.attempts[-1].handle["job"], name)


def waiting(run: Record, seen: Seen) -> str:
    return f"{run.attempts[-1].handle['job']} is waiting" + (f": {seen.message}" if seen.message else ".")
