"""The supervisor's count of memory. tests/runner/test_runs.py has the rest of it."""

import subprocess
import sys

import psutil
import pytest

from rl_trainer import supervise

CHILD = "import os, sys\nprint(flush=True)\nfor line in sys.stdin: exec(line); print(flush=True)"


def test_between_walks_it_follows_growth_and_counts_a_forks_pages_once(monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", CHILD], **pipes) as child:

        def after(code):
            print(code, file=child.stdin)
            child.stdout.readline()
            return memory.gib() - start

        child.stdout.readline()
        memory = supervise.Memory()
        start, memory._next_walk = memory.gib(), float("inf")
        with monkeypatch.context() as patch:
            patch.delattr(psutil.Process, "memory_full_info")
            assert after("held = b'x' * 2**28") == pytest.approx(0.25, abs=0.02)
        # The copy waits for the end of its input, which only the original's exit brings.
        fork = "r, w = os.pipe(); os.fork() or (os.close(w), os.read(r, 1), os._exit(0))"
        assert after(fork) == pytest.approx(0.25, abs=0.02)
