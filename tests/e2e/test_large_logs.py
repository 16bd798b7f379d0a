"""A gigabyte of log is read in little memory. With `-s`, this prints what docs/status.md reports."""

import json
import os
import subprocess

import pytest

from support import logs, real

SIZE = 10**9
CHATTER = f"{logs.WORKER}INFO 12-01 10:00:00 [loggers.py:1] Avg generation throughput: 1234.5 tokens/s\n"
FIGURES = {f"perf__figure_{number}": 0.123456789 for number in range(70)}
HANDLED = "\n".join(logs.traceback("TimeoutError: slow", "run", "call", "wait", speaker=logs.WORKER)) + "\n"
PIECES = {
    "steps alone": lambda number: logs.step(number, **FIGURES) + "\n",
    "steps and chatter": lambda number: CHATTER * 200 + logs.step(number, **FIGURES) + "\n",
    "a traceback in every step": lambda number: CHATTER * 200 + HANDLED + logs.step(number, **FIGURES) + "\n",
    "no newline": lambda number: "x" * 100_000,
}


@pytest.mark.full
@pytest.mark.parametrize("kind", PIECES)
def test_a_gigabyte_takes_under_200_mb(tmp_path, kind):
    log, number = tmp_path / "large.log", 0
    with log.open("w") as file:
        while file.tell() < SIZE:
            file.write(PIECES[kind](number := number + 1))
        file.write("\n".join(["", logs.step(number + 1), *logs.traceback("MemoryError"), ""]))
    with subprocess.Popen([real.RECIPE, "status", log, "--json"], stdout=subprocess.PIPE) as reader:
        found, usage = json.load(reader.stdout), os.wait4(reader.pid, 0)[2]
    log.unlink()
    print(f"{kind}: {usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {usage.ru_maxrss / 1024:.0f} MiB")
    assert (found["last_step"], found["cause"]["kind"]) == (number + 1, "host-oom")
    assert usage.ru_maxrss * 1024 < 200 * 10**6
