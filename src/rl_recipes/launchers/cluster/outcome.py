"""Works out what became of a run's job, from the cluster's status and from the files that its nodes left."""

import signal
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from rl_recipes import launchers
from rl_recipes.base.problems import Refused
from rl_recipes.launchers import Status
from rl_recipes.runs import causes, remote_output, signs
from rl_recipes.runs.causes import Cause, Exit
from rl_recipes.runs.record import Record
from rl_trainer import masking, remote, supervise
from rl_trainer.durable import Store

GIVEN_UP = "given up"
"""The content of the file that cancels a job, if its cluster could not be reached."""

_SUBMITTING_S = 60
_CLUSTER_LOG_LINES = 12


def status(run: Record) -> Status:
    """Ask the cluster about the run's last job. If it is out of reach, the output may show the job's end."""

    def read_job_file(name: str) -> Any:
        with remote_output.connect(run.plan) as store:
            return store.read(job_file(run, name))

    attempt = run.attempts[-1]
    try:
        found = launchers.load(attempt.launcher).status(attempt.handle)
    except Refused:
        has_succeeded = (read_job_file(remote.REPORT) or {}).get("exit_code") == 0
        if has_succeeded or read_job_file(remote.CANCELLED) == GIVEN_UP:
            return Status("absent")
        raise
    age = datetime.now(UTC) - datetime.fromisoformat(attempt.started)
    is_new = found.state == "absent" and age.total_seconds() < _SUBMITTING_S
    if is_new and not read_job_file(remote.CANCELLED) and not read_job_file(remote.REPORT):
        return Status("waiting", "it is being submitted")  # Its record is written first.
    return found


def ended(store: Store, run: Record, last_status: Status) -> Record:
    """Return the record of a run whose job is over. This writes nothing."""
    node_report = store.read(job_file(run, remote.REPORT))
    process, checkpoint = supervise.Report(**node_report or {}), store.newest()
    if process.exit_code == 0:
        return run.ended(process, checkpoint, causes.shortfall(run.folder, checkpoint))
    if last_status.state == "stopped" or store.read(job_file(run, remote.CANCELLED)):
        return run.ended(process, checkpoint, is_cancelled=True)
    if failure := store.read(job_file(run, remote.FAILURE)):
        cause = Cause(**failure)
    elif last_status.state == "absent" and (process.exit_code or -1) < 0:
        cause = Cause(kind="other", message="The cluster no longer has the job.", fix=signs.RESUME)
    elif node_report is None:
        cause = _never_started(run, last_status)
    else:
        exit = Exit(process.exit_code or -signal.SIGKILL, process.oom_killed or last_status.oom_killed)
        log, offset = run.folder / supervise.LOG, run.attempts[-1].log_offset
        cause = causes.explain(log, offset, exit, run.plan.framework)
        if cause.kind == "preempted":
            cause = replace(cause, message="The job lost a node, or was preempted.")
    return run.ended(process, checkpoint, cause)


def job_file(run: Record, name: str) -> str:
    """Return where the open job's file called `name` lies in the run's output."""
    return remote.job_file(_job_name(run), name)


def waiting_line(run: Record, waiting: Status) -> str:
    return f"{_job_name(run)} is waiting" + (f": {waiting.message}" if waiting.message else ".")


def _job_name(run: Record) -> str:
    assert run.open_job
    return run.open_job.job


def _never_started(run: Record, last_status: Status) -> Cause:
    attempt, lines = run.attempts[-1], last_status.message.strip().splitlines()
    with suppress(Refused):
        logged = launchers.load(attempt.launcher).logs(attempt.handle).strip().splitlines()
        lines = lines[:1] + (logged or lines[1:])[-_CLUSTER_LOG_LINES:]
    heading = f"The job {_job_name(run)} ended before its first node reached the output."
    message = "\n    ".join([heading, *lines])
    fix = "Check the image, and that the nodes can read and write the output."
    return Cause(kind="other", message=masking.masked(message, run.plan.secrets), fix=fix)
