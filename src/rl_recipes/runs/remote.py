"""Sees a run through on a cluster: submits an attempt, follows it, retries a preemption, closes the record.

The job does not depend on this process. Whoever looks next, from any machine, works out from the output and
the engine how the job has ended. A detached run is this module as a process of its own.
"""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rl_recipes import cluster, console, launchers, report
from rl_recipes.cluster import Seen, output
from rl_recipes.launchers import Exit
from rl_recipes.plan import MODEL, Plan
from rl_recipes.problems import Refused, refusal
from rl_recipes.runs import buckets, causes, driver, outputs, progress, record, signs
from rl_recipes.runs.causes import Cause
from rl_recipes.runs.record import Attempt, Record, State
from rl_recipes.site import Site
from rl_trainer import remote, supervise
from rl_trainer.durable import Store

_POLL_S = 2
_OUTAGE_S = 600
_STOPPING_S = 180
_ENGINE_LINES = 12


def is_live(found: Record) -> bool:
    return found.state == "running" and _open_attempt(found) is not None


def start(planned: Plan, stage: Callable[[Record], Record], detach: bool) -> Record:
    """Stage the run and submit its next attempt, unless it turns out to have a live one."""
    with record.claim(planned.folder) as claim:
        current = outputs.restore(planned, checkpoint=False) or Record(plan=planned)
        if _open_attempt(current):
            current = _conclude(current, may_retry=False) or current
        if current.state == "succeeded":
            return current
        if not is_live(current):
            driver.stop_leftovers(current)
            current = replace(current, plan=replace(planned, id=current.plan.id), state="running", cause=None)
            current = stage(current.save())
            (planned.folder / MODEL).unlink(missing_ok=True)  # Only the tokenizer is here.
            with output.connect(planned) as store:
                output.put_inputs(store, current)
                output.adopt_local_checkpoint(store, current)
            record.index(current)
            current = _submit(current)
        return driver.detach(current, claim, __name__) if detach else follow(current)


def attach(found: Record, detach: bool) -> Record:
    """Follow a run whose job is live, in place of submitting another."""
    console.say(f"{found.plan.id} is already on the cluster, as the job {found.attempts[-1].handle['job']}.")
    planned = found.plan.at(found.plan.output)
    if not record.is_claimed(planned.folder):
        with record.claim(planned.folder) as claim:
            current = outputs.restore(planned, checkpoint=False) or found
            record.index(current)
            return driver.detach(current, claim, __name__) if detach else follow(current)
    if detach:
        return found
    with suppress(KeyboardInterrupt), progress.display(planned.folder) as update:
        while record.is_claimed(planned.folder):  # Its runner does the work.
            update()
            time.sleep(0.25)
    return record.find(str(planned.folder))


def follow(current: Record) -> Record:
    """The caller holds the claim on the run's folder. Ctrl-C ends the following, and not the job."""
    try:
        for retries_left in reversed(range(current.plan.retries + 1)):
            if not is_live(current := _watch(current, may_retry=retries_left > 0)):
                if current.state != "running":
                    break
                current = _submit(current)
    except KeyboardInterrupt:
        console.say(f"The job goes on. `recipe cancel {current.plan.id}` stops it.")
    return current


def observe(found: Record) -> Record:
    """The run as it is now. This writes nothing to the output."""
    if found.state == "running" and not _open_attempt(found) and not record.is_claimed(found.folder):
        return replace(found, state="interrupted")
    if not is_live(found):
        return found
    try:
        seen = _look(found)
    except Refused as refused:
        console.report(replace(problem, severity="warning") for problem in refused.problems)
        seen = None
    if seen and seen.state == "waiting":
        console.say(_waiting(found, seen))
    with output.connect(found.plan) as store:
        output.pull(store, found)
        found = replace(found, checkpoint=store.newest())
        # While a runner follows it, an ended attempt may be about to be tried again.
        if record.is_claimed(found.folder) or (seen and seen.is_live):
            return found
        exit_code = (store.read(_note(found, remote.REPORT)) or {}).get("exit_code")
        return _ended(store, found, seen or Seen("absent")) if seen or exit_code == 0 else found


def cancel(found: Record) -> Record:
    """From any machine. It returns once the engine says that the job has ended."""
    plan, deadline = found.plan.at(found.plan.output), time.monotonic() + _STOPPING_S
    stopped = None
    while is_live(found) or record.is_claimed(plan.folder):
        if time.monotonic() > deadline:
            raise refusal("cancel", f"The job is still stopping after {_STOPPING_S} s.", "Cancel it again.")
        if is_live(found) and _locate(found)[2] != stopped:
            _look(found)  # An unreachable cluster is refused before anything is marked.
            with output.connect(plan) as store:
                store.write(_note(found, remote.CANCELLED), record.now())
            launcher, site, stopped = _locate(found)
            launcher.cancel(site, stopped)
        time.sleep(0.5)
        found = record.find(plan.output)  # Its runner may just have begun another attempt.
    with record.claim(plan.folder):
        current = outputs.restore(plan, checkpoint=False) or found
        if _open_attempt(current):
            return _conclude(current, may_retry=False) or current
        if current.state != "running":
            return current
        with output.connect(plan) as store:
            return output.save(store, replace(current, state="cancelled"))


def _submit(current: Record) -> Record:
    plan, launcher = current.plan, cluster.load(current.plan.launcher)
    site, number = cluster.site_of(plan), len(current.attempts) + 1
    # An engine remembers the names of an earlier run whose output has since been deleted.
    while (seen := launcher.status(site, job := cluster.job_name(plan, number))).state != "absent":
        if seen.is_live:
            message = (
                f"The job {job} is already writing to {plan.output}, and the record there does not list it."
            )
            raise refusal(
                "--output", message, "Stop that job with the cluster's own tools, or name another --output."
            )
        number += 1
    with output.connect(plan) as store:
        output.pull(store, current)
        log, resumed_from = plan.folder / supervise.LOG, store.newest()
        attempt = Attempt(
            launcher=plan.launcher,
            handle={"job": job, "site": plan.site},
            log_offset=log.stat().st_size if log.exists() else 0,
            resumed_from=resumed_from,
        )
        if current.attempts:
            console.say(f"Going on from {resumed_from or 'the start, as there is no complete checkpoint'}.")
        # First, since the nodes read the plan there, and so that no job is ever without a record.
        submitted = output.save(
            store, replace(current, attempts=(*current.attempts, attempt), checkpoint=resumed_from)
        )
    try:
        launcher.submit(plan, job)
    except Refused as refused:
        with suppress(Refused):  # If the cluster cannot be asked, the next command finds out.
            if launcher.status(site, job).is_live:  # Its answer was lost, or another runner was first.
                return submitted
            problem = refused.problems[0]
            cause = Cause(kind="other", message=problem.message, fix=problem.fix)
            attempts = (*current.attempts, replace(attempt, ended=record.now(), cause=cause))
            with output.connect(plan) as store:
                output.save(store, replace(submitted, state="failed", cause=cause, attempts=attempts))
        raise
    console.say(f"Submitted {plan.id} to {plan.launcher} as the job {job}. Its output goes to {plan.output}.")
    return submitted


def _watch(current: Record, *, may_retry: bool) -> Record:
    """Returns once the attempt has ended. The state is still `running` if it is to be tried again."""
    said, failing_since = "", None
    with progress.display(current.folder) as update:
        while True:
            try:
                if not (seen := _look(current)).is_live and (
                    closed := _conclude(current, may_retry=may_retry)
                ):
                    return closed
                with output.connect(current.plan) as store:
                    output.pull(store, current)
                news, failing_since = _waiting(current, seen) if seen.state == "waiting" else "", None
            except Refused as refused:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _OUTAGE_S:
                    fix = f"The job may well go on. `recipe resume {current.plan.id}` follows it again."
                    raise refusal("cluster", refused.problems[0].message, fix) from None
                news = f"warning: {refused.problems[0].message} Trying again."
            if news and news != said:
                console.say(said := news)
            update()
            time.sleep(_POLL_S)


def _conclude(current: Record, *, may_retry: bool) -> Record | None:
    """Close the open attempt, if its job has ended."""
    if (seen := _look(current)).is_live:
        return None
    with output.connect(current.plan) as store:
        stored = store.read(remote.RECORD)
        if stored and stored["attempts"][-1:] and stored["attempts"][-1]["id"] != current.attempts[-1].id:
            # Another runner has already begun the next attempt.
            (current.folder / record.NAME).write_text(json.dumps(stored, indent=2) + "\n")
            return record.load(current.folder)
        output.pull(store, current)
        closed = _ended(store, current, seen)
        if closed.cause and closed.cause.kind in driver.WORTH_RETRYING and may_retry:
            console.say(f"{closed.cause.message} Trying again.")
            return replace(closed, state="running", cause=None)
        if not buckets.is_uri(closed.plan.output):
            store.discard_unfinished()  # Commands that read the folder would take them for checkpoints.
        report.write_for(closed)
        return output.save(store, closed, "report.html")


def _ended(store: Store, current: Record, seen: Seen) -> Record:
    """The record of a run whose job is over, by what the nodes left and what the engine says."""
    attempt, left = current.attempts[-1], store.read(_note(current, remote.REPORT))
    process = supervise.Report(**left) if left else supervise.Report()
    state: State = "failed"
    cause = None
    if process.exit_code == 0:
        state = "succeeded"
    elif seen.state == "stopped" or store.read(_note(current, remote.CANCELLED)):
        state = "cancelled"
    elif failure := store.read(_note(current, remote.FAILURE)):
        cause = Cause(**failure)
    elif seen.state == "absent" and (process.exit_code or -1) < 0:
        cause = Cause(kind="other", message="The cluster no longer has the job.", fix=signs.RESUME)
    elif left is None:
        cause = _never_started(current, seen)
    else:
        ended = Exit(process.exit_code or -signal.SIGKILL, process.oom_killed or seen.oom_killed)
        cause = causes.explain(current.folder / supervise.LOG, attempt.log_offset, ended)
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
    launcher, site, job = _locate(current)
    lines = seen.message.strip().splitlines()
    with suppress(Refused):
        lines = lines[:1] + (launcher.logs(site, job).strip().splitlines() or lines[1:])[-_ENGINE_LINES:]
    message = "\n    ".join([f"The job {job} ended before its first node reached the output.", *lines])
    fix = "Check the image, and that the nodes can read and write the output."
    return Cause(kind="other", message=supervise.masked(message, current.plan.secrets), fix=fix)


def _open_attempt(run: Record) -> Attempt | None:
    last = run.attempts[-1] if run.attempts else None
    return last if last and not last.ended and last.launcher in launchers.CLUSTERS else None


def _locate(run: Record) -> tuple[cluster.Cluster, Site, str]:
    attempt = run.attempts[-1]
    return cluster.load(attempt.launcher), Site.from_json(attempt.handle["site"]), attempt.handle["job"]


def _look(run: Record) -> Seen:
    launcher, site, job = _locate(run)
    return launcher.status(site, job)


def _note(run: Record, name: str) -> str:
    return remote.note(run.attempts[-1].handle["job"], name)


def _waiting(run: Record, seen: Seen) -> str:
    return f"{run.attempts[-1].handle['job']} is waiting" + (f": {seen.message}" if seen.message else ".")


if __name__ == "__main__":
    try:
        console.say(progress.summary(follow(record.load(Path(sys.argv[1])))))
    except Refused as refused:
        console.report(refused.problems)
