"""The life of a run: check, prepare, stage, submit, watch, and close the record."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rl_recipes import check, console, frameworks, launchers, plan, preflight
from rl_recipes.documents import short
from rl_recipes.job import Job
from rl_recipes.plan import Plan
from rl_recipes.problems import Problem, refuse_errors
from rl_recipes.runs import causes, inputs, progress, record
from rl_recipes.runs.record import Attempt, Record, State
from rl_trainer import supervise

_POLL_S = 0.25


def prepare(job: Job, launcher_name: str = "local") -> None:
    """Fetch and build all that a run needs. This may be a login node, so its hardware only draws warnings."""
    launcher = launchers.load(launcher_name)
    warnings = refuse_errors(check.check(job))
    hardware = [replace(problem, severity="warning") for problem in launcher.preflight(job)]
    room = preflight.disk(job, launcher.downloads(job), None)
    console.report(refuse_errors([*preflight.credentials(job), *room, *hardware]))
    _fetch(job, warnings)
    launcher.prepare(job, plan.make(job, launcher_name))


def run(job: Job, launcher_name: str = "local", output: Path | None = None, *, force: bool = False) -> Record:
    """Train, or go on with the same run if `output` holds it. `force` overrules the machine's checks."""
    launcher = launchers.load(launcher_name)
    warnings = refuse_errors(check.check(job))
    planned = plan.make(job, launcher_name, output)
    folder = Path(planned.output)
    if (earlier := record.earlier(planned)) and earlier.state == "succeeded":
        return earlier
    machine = [*launcher.preflight(job), *preflight.disk(job, launcher.downloads(job), folder)]
    machine = [replace(problem, severity="warning") if force else problem for problem in machine]
    console.report(refuse_errors([*preflight.credentials(job), *machine]))
    fetched = _fetch(job, warnings)
    planned = launcher.prepare(job, planned)
    with record.claim(folder):
        current = _open(planned)
        return _attempt(replace(current, inputs=inputs.stage(job, fetched, folder)))


def _fetch(job: Job, static_warnings: list[Problem]) -> inputs.Inputs:
    fetched = inputs.fetch(job)
    # What was said of the data before the download gives way to what the real rows show.
    limits = frameworks.load(job.framework).data_limits(job)
    superseded = ("data", limits.prompt_key) if limits else ()
    console.report([*(each for each in static_warnings if each.key not in superseded), *fetched.warnings])
    return fetched


def _open(planned: Plan) -> Record:
    earlier = record.earlier(planned)
    if earlier is None:
        return Record(plan=planned).save()
    console.say(f"Going on with {earlier.plan.id}, from its newest checkpoint if it has one.")
    if earlier.attempts and not earlier.attempts[-1].ended:
        launchers.load(earlier.plan.launcher).cancel(earlier.attempts[-1].handle)
    return replace(earlier, plan=replace(planned, id=earlier.plan.id), state="running", cause=None).save()


def _attempt(current: Record) -> Record:
    folder, launcher = current.folder, launchers.load(current.plan.launcher)
    log = folder / supervise.LOG
    log.touch()
    (folder / supervise.REPORT).unlink(missing_ok=True)
    console.say(f"Training in {short(folder)}. The trainer's output goes to {log.name} there.")
    with _stop_requests() as stops:
        offset, earlier = log.stat().st_size, current.attempts
        attempt = Attempt(started=record.now(), log_offset=offset, handle=launcher.submit(current.plan))
        try:
            replace(current, attempts=(*earlier, attempt)).save()
            with progress.display(folder) as update:
                while (ended := launcher.status(attempt.handle)) is None and not stops:
                    update()
                    time.sleep(_POLL_S)
        finally:
            launcher.cancel(attempt.handle)
        state: State = "cancelled" if ended is None else "failed" if ended.code else "succeeded"
        attempt = replace(
            attempt,
            ended=record.now(),
            exit_code=ended.code if ended else None,
            peak_host_memory_gib=supervise.read_report(folder).peak_memory_gib,
        )
        checkpoint = frameworks.load(current.plan.framework).latest_checkpoint(folder)
        return replace(
            current,
            state=state,
            attempts=(*earlier, attempt),
            cause=causes.explain(log, offset, ended) if ended and ended.code else None,
            checkpoint=str(checkpoint.relative_to(folder)) if checkpoint else None,
        ).save()


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collect the signals that ask for a stop, so that none can interrupt the stopping or the record."""
    received: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if not _nohup(number)]
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _nohup(number: int) -> bool:
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
