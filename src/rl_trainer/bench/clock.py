"""Time that other programs on the machine do not add to."""

import faulthandler
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

SLICE_EVERY_S = 0.15
SLICES_AROUND = 3
_STDERR = 2


def beside_reference(
    work: Callable[[], object], reference: Callable[[], object], *, interrupt: bool
) -> tuple[float, float]:
    """Return the own seconds of `work`, and the mean ones of `reference`, run before and after it.

    With `interrupt` it also runs all through the work, so that both meet the same caches and memory traffic.
    """
    before = [own_seconds(reference) for _ in range(SLICES_AROUND)]
    during: list[float] = []

    def take_slice(*_: object) -> None:
        during.append(own_seconds(reference))
        signal.setitimer(signal.ITIMER_REAL, SLICE_EVERY_S)

    # oneDNN's AVX kernels point the stack at a heap buffer, so a signal's frame would overwrite what lies
    # before it. This gives the thread a separate stack for signals, which Python's handlers then use.
    faulthandler.enable(_STDERR)
    handler = signal.signal(signal.SIGALRM, take_slice)

    def interrupted() -> None:
        signal.setitimer(signal.ITIMER_REAL, SLICE_EVERY_S * interrupt)
        try:
            work()
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)

    seconds = own_seconds(interrupted) - sum(during)
    signal.signal(signal.SIGALRM, handler)
    after = [own_seconds(reference) for _ in range(SLICES_AROUND)]
    return seconds, fmean(before + during + after)


def own_seconds(work: Callable[[], object]) -> float:
    """Run `work`, and return its seconds less those spent waiting for a core. Sleeping counts.

    Several threads' waits overlap, so for work on several threads this comes to its CPU time.
    """
    waited, cpu, started = _run_queue_seconds(), time.process_time(), time.perf_counter()
    work()
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
    waits = sum(seconds - waited.get(thread, 0) for thread, seconds in _run_queue_seconds().items())
    return max(cpu, elapsed - waits)


def _run_queue_seconds() -> dict[str, float]:
    """Return the seconds that each thread has waited for a core, if the kernel keeps that count."""
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            found[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return found
