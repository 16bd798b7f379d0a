"""Sees a staged run through: submits it, watches it, tries again after a preemption, and closes its record.

A detached run is this module as a process of its own.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from rl_recipes import launchers
from rl_recipes.base import console
from rl_recipes.base.problems import Refused
from rl_recipes.runner import rewinding
from rl_recipes.runner.outputs import CANCEL, RUNNER_LOG
from rl_recipes.runner.uploads import Uploader
from rl_recipes.runs import buckets, causes, progress, record, report
from rl_recipes.runs.causes import Cause
from rl_recipes.runs.record import Attempt, Record, State
from rl_trainer import supervise

# Anything else, such as an OOM or a wrong setting, would only fail again.
WORTH_RETRYING = ("preempted", "network")
_POLL_S = 0.5


def drive(current: Record) -> Record:
    """The caller holds the claim on the run's folder."""
    with _stop_requests(current.folder) as stop_requested:
        for retries_left in reversed(range(current.plan.retries + 1)):
            current = _attempt(current, stop_requested, may_retry=retries_left > 0)
            if current.state != "running":
                break
    return current


def detach(current: Record, claim: IO[str], module: str = __name__) -> Record:
    """Hand the run, and the claim on its folder, to a process that outlives the terminal."""
    with (current.folder / RUNNER_LOG).open("ab") as log:
        subprocess.Popen(
            [sys.executable, "-m", module, current.folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[claim.fileno()],
            start_new_session=True,
        )
    return current


def cancel(found: Record) -> Record:
    """Stop a run from outside, and return once nothing of it is left."""
    if record.is_claimed(found.folder):
        (found.folder / CANCEL).touch()
        while record.is_claimed(found.folder):
            _wake_runner(found.folder)
            time.sleep(_POLL_S)
    with record.claim(found.folder):
        current = record.load(found.folder)
        if current.state != "running":
            return current
        stop_leftovers(current)
        return replace(current, state="cancelled", checkpoint=current.latest_checkpoint()).save()


def _wake_runner(folder: Path) -> None:
    """After Ctrl-Z, the runner holds the run's lock and cannot see that it is asked to stop."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_stopped = process.status() == psutil.STATUS_STOPPED
            if is_stopped and str(folder / record.LOCK) in (file.path for file in process.open_files()):
                process.resume()


def _attempt(current: Record, stop_requested: Callable[[], bool], *, may_retry: bool) -> Record:
    plan, folder, launcher = current.plan, current.folder, launchers.load(current.plan.launcher)
    stop_leftovers(current)
    log, resumed_from, earlier = folder / supervise.LOG, rewinding.before_attempt(current), current.attempts
    (folder / supervise.REPORT).unlink(missing_ok=True)
    log.touch()
    if earlier:
        console.say(f"Going on from {resumed_from or 'the start, as there is no sound checkpoint'}.")
    uploader = Uploader(plan, len(earlier)) if buckets.is_uri(plan.output) else None
    attempt = Attempt(
        log_offset=log.stat().st_size,
        resumed_from=resumed_from,
        launcher=plan.launcher,
        handle=launcher.submit(plan),
    )
    try:
        replace(current, attempts=(*earlier, attempt)).save()
        if uploader:
            uploader.start()
        with progress.display(folder) as update, _pauses() as pause:
            while (ended := launcher.status(attempt.handle)) is None:
                if stop_requested() or (uploader and uploader.superseded):
                    break
                current.checkpoint_folder.record_sizes()
                update()
                pause()
    finally:
        launcher.cancel(attempt.handle)
    current.checkpoint_folder.record_sizes()

    checkpoint, cause = current.latest_checkpoint(), None
    if ended and ended.code < 0 and stop_requested():  # The end of a login session signals every process.
        ended = None
    if ended:
        cause = (
            causes.explain(log, attempt.log_offset, ended)
            if ended.code
            else causes.shortfall(folder, checkpoint)
        )
    state: State = "failed" if cause else "succeeded" if ended else "cancelled"
    if cause and cause.kind in WORTH_RETRYING and may_retry and not stop_requested():
        console.say(f"{cause.message} Trying again.")
        state = "running"
    attempt = replace(
        attempt,
        ended=record.now(),
        exit_code=ended.code if ended else None,
        peak_host_memory_gib=supervise.read_report(folder).peak_memory_gib,
        cause=cause,
    )
    current = replace(current, attempts=(*earlier, attempt), checkpoint=checkpoint)
    return _close(current, state, uploader)


def _close(current: Record, state: State, uploader: Uploader | None) -> Record:
    """A run with a bucket has ended well only once its last checkpoint is there."""
    closed = replace(current, state=state, cause=current.attempts[-1].cause if state == "failed" else None)
    report.write_for(closed)
    if uploader is None:
        return closed.save()
    try:
        current.save()
        uploader.finish()
        closed.save()
        uploader.finish()
    except Refused as refused:
        fix = f"It is all in {current.folder}, and `recipe resume` uploads it. {refused.problems[0].fix}"
        cause = Cause(kind="checkpoint-write", message=refused.problems[0].message, fix=fix)
        return replace(closed, state="failed", cause=closed.cause or cause).save()
    return closed


def stop_leftovers(current: Record) -> None:
    """A killed runner's trainer may still be there."""
    if current.attempts and not (last := current.attempts[-1]).ended:
        with suppress(Refused):  # That launcher may not exist on this machine.
            if last.launcher not in launchers.CLUSTERS:  # A live job there has been refused by now.
                launchers.load(last.launcher).cancel(last.handle)


@contextmanager
def _pauses() -> Iterator[Callable[[], None]]:
    """The wait between two polls, which the end of a child process cuts short."""
    # A pipe, because an event is not safe in a signal handler, and before Python 3.13 a queue's `get` never
    # times out once a signal has arrived past its deadline, as one does after Ctrl-Z.
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def pause() -> None:
        if select.select([reader], [], [], _POLL_S)[0]:
            os.read(reader, 2**16)

    def wake(*_: object) -> None:
        with suppress(BlockingIOError):
            os.write(writer, b".")

    before = signal.signal(signal.SIGCHLD, wake)
    try:
        yield pause
    finally:
        signal.signal(signal.SIGCHLD, before)
        os.close(reader)
        os.close(writer)


@contextmanager
def _stop_requests(folder: Path) -> Iterator[Callable[[], bool]]:
    """Signals only set a flag, so that none can interrupt the stopping or the record."""
    signalled: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda number, _: signalled.append(number)) for number in numbers}
    try:
        yield lambda: bool(signalled) or (folder / CANCEL).exists()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


if __name__ == "__main__":
    console.say(progress.summary(drive(record.load(Path(sys.argv[1])))))
