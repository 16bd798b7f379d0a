"""Sees a run through on a cluster: submits an attempt, follows it, retries a preemption, closes the record.

The job does not depend on this process. Whoever looks next, from any machine, works out from the output and
the engine how the job has ended. A detached run is this module as a process of its own.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rl_recipes import launchers
from rl_recipes.base import console
from rl_recipes.base.problems import Refused, refusal
from rl_recipes.launchers import cluster
from rl_recipes.runner import cluster_jobs, driver, outputs
from rl_recipes.runs import buckets, progress, record, remote_output, report
from rl_recipes.runs.causes import Cause
from rl_recipes.runs.plan import MODEL, Plan
from rl_recipes.runs.record import Attempt, Record
from rl_trainer import remote, supervise

_POLL_S = 2
_OUTAGE_S = 600
_STOPPING_S = 180


def start(planned: Plan, stage: Callable[[Record], Record], detach: bool) -> Record:
    """Stage the run and submit its next attempt, unless it turns out to have a live one."""
    with record.claim(planned.folder) as claim:
        current = outputs.restore(planned, checkpoint=False) or Record(plan=planned)
        if cluster_jobs.open_attempt(current):
            current = _conclude(current, may_retry=False) or current
        if current.state == "succeeded":
            return current
        if not cluster_jobs.is_live(current):
            driver.stop_leftovers(current)
            current = replace(current, plan=replace(planned, id=current.plan.id), state="running", cause=None)
            current = stage(current.save())
            (planned.folder / MODEL).unlink(missing_ok=True)  # Only the tokenizer is here.
            with remote_output.connect(planned) as store:
                remote_output.put_inputs(store, current)
                remote_output.adopt_local_checkpoint(store, current)
            record.index(current)
            current = _submit(current)
        return driver.detach(current, claim, __name__) if detach else follow(current)


def rejoin(found: Record, *, force: bool, detach: bool) -> Record | None:
    """Deal with a run that needs no new job. `force` passes over a job that cannot be reached."""
    if found.state == "succeeded":
        return _close_unwatched(found)
    if not cluster_jobs.is_live(found):
        return None
    try:
        cluster_jobs.look(found)
    except Refused as refused:
        if not force:
            (problem,) = refused.problems
            fix = f"{problem.fix} If that cluster is gone, name another, and --force gives its job up."
            raise Refused(replace(problem, fix=fix)) from None
        return None
    return _attach(found, detach)


def _close_unwatched(found: Record) -> Record:
    """A job that ended with no runner watching has left its record open, and has no report."""
    plan = found.plan.at(found.plan.output)
    if found.plan.launcher not in launchers.CLUSTERS or record.is_claimed(plan.folder):
        return found
    with record.claim(plan.folder):
        current = outputs.restore(plan, checkpoint=False) or found
        return (_conclude(current, may_retry=False) if cluster_jobs.open_attempt(current) else None) or found


def give_up(found: Record) -> None:
    """Let go of a job whose cluster cannot be reached. Should it be alive, its first node stops on this."""
    plan = found.plan
    with remote_output.connect(plan) as store:
        store.write(cluster_jobs.note(found, remote.CANCELLED), cluster_jobs.GIVEN_UP)
    deadline = time.monotonic() + _STOPPING_S
    while record.is_claimed(plan.at(plan.output).folder) and time.monotonic() < deadline:
        time.sleep(0.25)


def _attach(found: Record, detach: bool) -> Record:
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
            if not cluster_jobs.is_live(current := _watch(current, may_retry=retries_left > 0)):
                if current.state != "running":
                    break
                current = _submit(current)
    except KeyboardInterrupt:
        console.say(f"The job goes on. `recipe cancel {current.plan.id}` stops it.")
    return current


def cancel(found: Record) -> Record:
    """From any machine. It returns once the engine says that the job has ended."""
    plan, deadline = found.plan.at(found.plan.output), time.monotonic() + _STOPPING_S
    stopped = None
    while cluster_jobs.is_live(found) or record.is_claimed(plan.folder):
        if time.monotonic() > deadline:
            raise refusal("cancel", f"The job is still stopping after {_STOPPING_S} s.", "Cancel it again.")
        if cluster_jobs.is_live(found) and cluster_jobs.locate(found)[2] != stopped:
            cluster_jobs.look(found)  # An unreachable cluster is refused before anything is marked.
            with remote_output.connect(plan) as store:
                store.write(cluster_jobs.note(found, remote.CANCELLED), "cancelled")
            launcher, site, stopped = cluster_jobs.locate(found)
            launcher.cancel(site, stopped)
        time.sleep(0.5)
        found = record.find(plan.output)  # Its runner may just have begun another attempt.
    with record.claim(plan.folder):
        current = outputs.restore(plan, checkpoint=False) or found
        if cluster_jobs.open_attempt(current):
            return _conclude(current, may_retry=False) or current
        if current.state != "running":
            return current
        with remote_output.connect(plan) as store:
            return remote_output.save(store, replace(current, state="cancelled"))


def _submit(current: Record) -> Record:
    plan, launcher = current.plan, cluster.load(current.plan.launcher)
    used = [int(each.handle["job"].rpartition("-")[2]) for each in current.attempts if "job" in each.handle]
    site, number = cluster.site_of(plan), max([len(current.attempts), *used]) + 1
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
    with remote_output.connect(plan) as store:
        remote_output.pull(store, current)
        for note in store.set_aside_after(store.newest_sound() or 0):
            console.say(note)
        log, resumed_from = plan.folder / supervise.LOG, store.newest()
        attempt = Attempt(
            launcher=plan.launcher,
            handle={"job": job, "site": plan.site},
            log_offset=log.stat().st_size if log.exists() else 0,
            resumed_from=resumed_from,
        )
        if current.attempts:
            console.say(f"Going on from {resumed_from or 'the start, as there is no sound checkpoint'}.")
        # First, since the nodes read the plan there, and so that no job is ever without a record.
        submitted = remote_output.save(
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
            with remote_output.connect(plan) as store:
                remote_output.save(store, replace(submitted, state="failed", cause=cause, attempts=attempts))
        raise
    console.say(f"Submitted {plan.id} to {plan.launcher} as the job {job}. Its output goes to {plan.output}.")
    return submitted


def _watch(current: Record, *, may_retry: bool) -> Record:
    """Returns once the attempt has ended. The state is still `running` if it is to be tried again."""
    said, failing_since = "", None
    with progress.display(current.folder) as update:
        while True:
            try:
                if not (seen := cluster_jobs.look(current)).is_live and (
                    closed := _conclude(current, may_retry=may_retry)
                ):
                    return closed
                with remote_output.connect(current.plan) as store:
                    remote_output.pull(store, current)
                news, failing_since = (
                    cluster_jobs.waiting(current, seen) if seen.state == "waiting" else "",
                    None,
                )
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
    if (seen := cluster_jobs.look(current)).is_live:
        return None
    with remote_output.connect(current.plan) as store:
        stored = store.read(remote.RECORD)
        if stored and stored["attempts"][-1:] and stored["attempts"][-1]["id"] != current.attempts[-1].id:
            # Another runner has already begun the next attempt.
            (current.folder / record.NAME).write_text(json.dumps(stored, indent=2) + "\n")
            return record.load(current.folder)
        remote_output.pull(store, current)
        closed = cluster_jobs.ended(store, current, seen)
        if closed.cause and closed.cause.kind in driver.WORTH_RETRYING and may_retry:
            console.say(f"{closed.cause.message} Trying again.")
            return replace(closed, state="running", cause=None)
        if not buckets.is_uri(closed.plan.output):
            # Commands that read the folder would take an unfinished upload for a checkpoint.
            store.set_aside_after(max(store.complete_steps(), default=0))
        report.write_for(closed)
        return remote_output.save(store, closed, report.NAME)


if __name__ == "__main__":
    try:
        console.say(progress.summary(follow(record.load(Path(sys.argv[1])))))
    except Refused as refused:
        console.report(refused.problems)
