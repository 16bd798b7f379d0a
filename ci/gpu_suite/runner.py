"""Hands the plan's cases to workers, and saves each outcome as it comes. Needs only Python."""

import json
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpu_suite import CACHE, PACKAGES, PLAN, ROOT, code_hash, results

PART_SECONDS = 510
CASE_SECONDS = 270
"""So a case that hangs leaves its part time for others."""
LEAST_SECONDS = 20
"""No case is begun with less."""
TAIL_LINES = 25
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

Case = Mapping[str, Any]


class Worker:
    """A process that reads cases from its standard input, and answers on a pipe of its own."""

    def __init__(self, name: str, variables: Mapping[str, str], log: Path) -> None:
        self.name, self.scratch = name, tempfile.mkdtemp(prefix="gpu-")
        own = {"TMPDIR": self.scratch} | (
            {"VERL_USE_EXTERNAL_MODULES": "gpu_suite.stock"} if name == "stock" else {}
        )
        reading, writing = os.pipe()
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gpu_suite.worker", str(writing)],
                cwd=self.scratch,
                env={**variables, **own},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                process_group=0,
            )
        os.close(writing)
        self.answers = os.fdopen(reading)

    def ask(self, case: Case, seconds: float) -> dict[str, Any]:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(case).encode() + b"\n")
        if not select.select([self.answers], [], [], seconds)[0]:
            return {"state": "failed", "reason": f"It did not end within {seconds:.0f} s."}
        if answer := self.answers.readline():
            return dict(json.loads(answer))
        return {"state": "failed", "reason": f"Its process ended with status {self.process.wait()}."}

    def stop(self) -> None:
        """Kill the worker, with the trace and the compilers that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.answers.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


def run(names: list[str], output: Path, device: str) -> int:
    """Run the named cases. Returns 1 if a case failed, or was left for lack of time."""
    plan = _plan()
    parts = select_cases(plan[device]["parts"], names)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    path = [ROOT / "ci/gpu_suite/stand_ins", _unpacked(), ROOT / "src", ROOT / "ci"]
    variables |= (
        OFFLINE
        | plan[device]["variables"]
        | {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(
                CACHE / "inductor"
            ),  # It would go with a worker's temporary folder.
        }
    )
    run_details = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "kind": device,
        **{key: plan[key] for key in ("commit", "uncommitted")},
        "edited_since_prepare": plan["code"] != code_hash(),
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    unfinished = run_cases(parts, variables, run_details, output.absolute())
    print(results.describe(results.load(output)))
    if unfinished:
        print(f"Not passed: {' '.join(unfinished)}\nThe whole output is in {output.with_suffix('.log')}.")
    return 1 if unfinished else 0


def select_cases(parts: Mapping[str, list[Case]], names: list[str]) -> dict[str, list[Case]]:
    """Return the cases whose whole names begin with one of `names`, or all of them."""
    whole = {
        part: [{**case, "name": f"{part}/{case['name']}"} for case in cases] for part, cases in parts.items()
    }
    known = [case["name"] for cases in whole.values() for case in cases]
    for name in names:
        if not any(each.startswith(name) for each in known):
            sys.exit("\n  ".join([f"No case begins with {name}. There are:", *known]))
    starts = tuple(names or [""])
    return {
        part: [case for case in cases if case["name"].startswith(starts)] for part, cases in whole.items()
    }


def run_cases(
    parts: Mapping[str, list[Case]], variables: Mapping[str, str], run_details: dict[str, Any], output: Path
) -> list[str]:
    """Returns the names of the cases that failed or were left."""
    run_id, log, unfinished = secrets.token_hex(4), output.with_suffix(".log"), []
    results.add(output, {"runs": {run_id: run_details}, "cases": {}})  # Any refusal comes before the work.
    log.touch()
    worker: Worker | None = None
    try:
        for cases in parts.values():
            deadline = time.monotonic() + PART_SECONDS
            for case in cases:
                started, position = time.monotonic(), log.stat().st_size
                if deadline - started < LEAST_SECONDS:
                    print(f"left     {case['name']}: its part's time is up.", flush=True)
                    unfinished.append(case["name"])
                    continue
                if worker and worker.name != case["process"]:
                    worker.stop()
                    worker = None
                worker = worker or Worker(case["process"], variables, log)
                outcome = worker.ask(case, min(CASE_SECONDS, deadline - started))
                if outcome.get("fatal"):
                    _print_tail(log, position)
                    sys.exit(f"No case can run here. {outcome['reason']}")
                run_details |= outcome.pop("machine", {})
                outcome |= {"run": run_id, "seconds": round(time.monotonic() - started, 1)}
                results.add(output, {"runs": {run_id: run_details}, "cases": {case["name"]: outcome}})
                reason = f": {outcome['reason']}" if "reason" in outcome else ""
                print(f"{outcome['state']:8} {case['name']} [{outcome['seconds']:.0f} s]{reason}", flush=True)
                if outcome["state"] == "failed":
                    unfinished.append(case["name"])
                    if not outcome.keys() & {"figures", "checks"}:  # It ended early, and the log says where.
                        _print_tail(log, position)
                    worker.stop()  # After a CUDA error, nothing works in that process.
                    worker = None
    finally:
        if worker:
            worker.stop()
    return unfinished


def _print_tail(log: Path, position: int) -> None:
    for line in log.read_bytes()[position:].decode(errors="replace").splitlines()[-TAIL_LINES:]:
        print(f"  | {line[:160]}", flush=True)


def _plan() -> dict[str, Any]:
    if not (PLAN.exists() and PACKAGES.exists()):
        sys.exit(f"{PLAN.parent} is missing. Run `hatch run ci/gpu prepare`, and bring that folder along.")
    plan: dict[str, Any] = json.loads(PLAN.read_bytes())
    if not sys.version.startswith(f"{plan['python']}."):
        sys.exit(f"The packages are for Python {plan['python']}. Start this with the one that has torch.")
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError:
        sys.exit("torch's process groups need the loopback interface. Run `ip link set lo up`.")
    return plan


def _unpacked() -> Path:
    with zipfile.ZipFile(PACKAGES) as archive:
        folder = CACHE / archive.comment.decode()
        if not folder.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=CACHE))
            archive.extractall(partial)
            partial.rename(folder)
    return folder
