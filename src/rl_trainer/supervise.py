"""Runs a trainer in the current folder: masks secrets in its log, measures it, and leaves no process behind.

Every launcher starts this, so a run's folder looks the same wherever it ran.
"""

import argparse
import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import psutil

from rl_trainer import masking
from rl_trainer.metrics import write_atomically

CODE = "inputs/code"
LOG = "train.log"
REPORT = "process.json"
GRACE_S = 10
"""Between SIGTERM and SIGKILL."""

_POLL_S, _SAMPLE_S = 0.5, 2.0
_PR_SET_CHILD_SUBREAPER = 36
_SHORT_PATH = 16
_MAX_LINE_BYTES = 2**20
# Given back when the trainer ends, so that a full disk still takes its last words and the record.
RESERVE, _RESERVE_BYTES = Path(".reserve"), 2**19


@dataclass
class Report:
    memory_gib: float = 0.0
    """The proportional set size of all the trainer's processes, which counts shared pages once."""
    peak_memory_gib: float = 0.0
    exit_code: int | None = None
    oom_killed: bool = False


def arguments(command: Sequence[str], secrets: Iterable[str], parent: int | None = None) -> list[str]:
    """Return Python's arguments for supervising `command`. The run stops when any `parent` is gone."""
    options = [f"--secret={name}" for name in secrets] + ([f"--parent={parent}"] if parent else [])
    return ["-m", "rl_trainer.supervise", *options, "--", *command]


def code_path(folder: Path) -> str:
    """Return the run's code as an entry of PYTHONPATH: relative to the run, if its path has a colon."""
    return CODE if os.pathsep in str(folder) else str(folder / CODE)


def read_report(folder: Path) -> Report:
    try:
        return Report(**json.loads((folder / REPORT).read_bytes()))
    except FileNotFoundError:
        return Report()


def supervise(command: Sequence[str], secrets: Iterable[str], parent: int | None) -> int:
    os.environ[masking.DECLARED] = ",".join(secrets)
    # Ray keeps each worker's output, unmasked, for anyone to read. Its sockets need a short path.
    home = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _SHORT_PATH else "/tmp"
    with tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as private:
        os.environ.setdefault("RAY_TMPDIR", private)
        return _run(command, parent)


def _run(command: Sequence[str], parent: int | None) -> int:
    # Ray's daemons leave their parents and process groups. A subreaper adopts such orphans, so the run's
    # processes are exactly this one's descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())

    report, memory, oom_kills, next_sample = Report(), Memory(), _oom_kills(), 0.0
    argv = [sys.executable, *command[1:]] if command[0] == "python" else command
    with suppress(OSError):
        RESERVE.write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros would take no room on a compressing disk.
    unwritten = bytearray()
    trainer = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    copier = threading.Thread(target=_copy_log, args=(trainer.stdout, unwritten), daemon=True)
    copier.start()
    waiter = threading.Thread(target=trainer.wait, daemon=True)
    waiter.start()
    while waiter.is_alive() and not stop.is_set() and parent in (None, os.getppid()):
        if (now := time.monotonic()) >= next_sample:
            report.memory_gib = memory.gib()
            report.peak_memory_gib = max(report.peak_memory_gib, report.memory_gib)
            _save(report)
            next_sample = now + _SAMPLE_S
        waiter.join(_POLL_S)

    code = trainer.returncode
    _stop_descendants()
    copier.join(GRACE_S)
    with suppress(OSError):
        RESERVE.unlink()
        with Path(LOG).open("ab") as log:
            log.write(bytes(unwritten))
    report.exit_code = -signal.SIGTERM if code is None else code
    report.oom_killed = code not in (None, 0) and _oom_kills() > oom_kills
    _save(report)
    return report.exit_code if report.exit_code >= 0 else 128 - report.exit_code


def _save(report: Report) -> None:
    with suppress(OSError):  # On a full disk, the trainer's own error is the one to report.
        write_atomically(Path(REPORT), json.dumps(asdict(report)))


def _copy_log(output: IO[bytes], unwritten: bytearray) -> None:
    masks = [(os.fsencode(value), stand_in.encode()) for value, stand_in in masking.masks()]
    with Path(LOG).open("ab", buffering=0) as log:
        while line := output.readline(_MAX_LINE_BYTES):
            for value, stand_in in masks:
                line = line.replace(value, stand_in)
            unwritten += line
            with suppress(OSError):  # Keep draining the pipe, or the trainer would block on it.
                del unwritten[: log.write(unwritten)]
            del unwritten[_RESERVE_BYTES // 2 :]


class Memory:
    """The proportional set size of this process's descendants.

    Reading it walks their page tables, at 0.2 s for 8 GiB, so that gets 0.1% of a core. In between,
    each process's share follows the kernel's count of its anonymous pages, which is free to read.
    """

    def __init__(self) -> None:
        self._offsets: dict[psutil.Process, int] = {}
        self._next_walk = 0.0
        self._pids: list[int] = []
        self._living: list[psutil.Process] = []

    def gib(self) -> float:
        if (pids := psutil.pids()) != self._pids:  # Finding the descendants reads a file for every process.
            self._pids, self._living = pids, psutil.Process().children(recursive=True)
        living, now, cpu_time = self._living, time.monotonic(), time.process_time()
        walks_all, total = now >= self._next_walk, 0
        offsets = {} if walks_all else {each: self._offsets[each] for each in living if each in self._offsets}
        for new in set(living) - offsets.keys():
            with suppress(psutil.Error):
                if parent := new.parent():
                    offsets.pop(parent, None)  # If that was a fork, the two now share its pages.
        for process in living:
            with suppress(psutil.Error):
                if process in offsets:
                    counts = process.memory_info()
                    total += max(0, counts.rss - counts.shared + offsets[process])
                else:
                    full = process.memory_full_info()
                    offsets[process] = full.pss - (full.rss - full.shared)
                    total += full.pss
        self._offsets = offsets
        if walks_all:
            self._next_walk = now + 1000 * (time.process_time() - cpu_time)
        return round(total / 2**30, 3)


def _oom_kills() -> int:
    """Return how many processes of this control group the kernel has killed for memory."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for root in {"": ["."], "memory": ["memory"]}.get(controllers, []):
                name = "memory.oom_control" if controllers else "memory.events"
                for folder in (Path("/sys/fs/cgroup", root, group.lstrip("/")), Path("/sys/fs/cgroup", root)):
                    if (folder / name).exists():
                        found = re.search(r"^oom_kill (\d+)", (folder / name).read_text(), re.MULTILINE)
                        return int(found[1]) if found else 0
    return 0


def _stop_descendants() -> None:
    deadline = time.monotonic() + GRACE_S
    terminated: set[psutil.Process] = set()
    while (living := psutil.Process().children(recursive=True)) and time.monotonic() < deadline + GRACE_S:
        for process in living:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in terminated:
                    process.terminate()
        terminated.update(living)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        time.sleep(0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--secret", action="append", default=[], help="a variable to mask in the log")
    parser.add_argument("--parent", type=int, help="stop when this process is gone")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    sys.exit(supervise(options.command, options.secret, options.parent))
