"""Time that other programs on the machine do not add to."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def own_seconds(work: Callable[[], object]) -> float:
    """The time that `work` took, less what it spent waiting for a core. Sleeping and blocking count.

    Several threads' waits overlap, so for work on several threads this comes to its CPU time.
    """
    waited, cpu, started = _waited(), time.process_time(), time.perf_counter()
    work()
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
    waits = sum(seconds - waited.get(thread, 0) for thread, seconds in _waited().items())
    return max(cpu, elapsed - waits)


def _waited() -> dict[str, float]:
    """By thread: the seconds for which it could have run and did not. Empty if the kernel keeps no count."""
    found = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            found[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return found
