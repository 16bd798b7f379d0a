"""Runs a group of checks in a process of its own, so that a crash or a hang fails those checks alone."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from rl_trainer.doctor import READ_THE_LOG, Check

HANG_S = 600

_EXCEPTION = re.compile(r"\b\w+(?:Error|Exception): .+")


def checks_of(module: str, request: Mapping[str, Any], names: Sequence[str]) -> list[Check]:
    """Run `python -m MODULE REQUEST.json RESULT.jsonl`. Any of `names` that it leaves out has failed."""
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=".") as folder:
        request_file, result = Path(folder, "request.json"), Path(folder, "result.jsonl")
        request_file.write_text(json.dumps(request))
        error = failure_of([sys.executable, "-m", module, str(request_file), str(result)])
        lines = result.read_text().splitlines() if result.exists() else []
    found = {fields["name"]: Check(**fields) for fields in map(json.loads, lines)}
    return [
        found.get(name) or Check(name, "failed", error or "It gave no result.", READ_THE_LOG)
        for name in names
    ]


def serve(examine: Callable[[Any], Iterable[Check]]) -> None:
    """Be the program that `checks_of` runs. Each check is saved at once, so a crash loses only the rest."""
    request, result = map(Path, sys.argv[1:])
    with result.open("w") as file:
        for check in examine(json.loads(request.read_bytes())):
            print(json.dumps(asdict(check)), file=file, flush=True)


def failure_of(
    command: Sequence[str], variables: Mapping[str, str] | None = None, limit_s: float = HANG_S
) -> str | None:
    """Run a command and copy its output to the log. Returns why it failed, if it did."""
    # A file, because a pipe stays open for as long as any process that the command has left behind.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen(command, env=os.environ | dict(variables or {}), stdout=output, stderr=output)
        try:
            status = process.wait(limit_s)
        except psutil.TimeoutExpired:
            status = None
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        output.seek(0)
        print(text := output.read(), flush=True)
    if status is None:
        return f"It had not ended after {limit_s:.0f} s."
    last_line = text.strip().rpartition("\n")[2]
    reasons = [f"It ended with status {status}. {last_line}", *_EXCEPTION.findall(text)]
    return reasons[-1].strip()[:300] if status else None
