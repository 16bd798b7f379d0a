"""Runs a framework's memory probe in a trainer environment, and caches the result by all its inputs."""

import json
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rl_recipes.base import console, hashing
from rl_recipes.base.problems import refusal
from rl_recipes.estimates import memory
from rl_recipes.estimates.memory import Probe, Unmodelled
from rl_recipes.estimates.usage import Usage
from rl_recipes.images import bundle, environments
from rl_recipes.images.variables import on_this_machine
from rl_recipes.jobs.job import Job
from rl_trainer import machine
from rl_trainer.metrics import write_atomically

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Reading:
    """What a probe wrote."""

    key: str
    """A hash of the request, the probe's code and its environment's lock."""
    lock_hash: str
    result: Mapping[str, Any]


def code_hash(framework: str) -> str:
    """Hash the trainer-side files that can alter a probe's result."""
    inert, folder = memory.load(framework).INERT_CODE, f"rl_trainer/{framework}/"
    return bundle.digest(
        {
            name: path
            for name, path in bundle.trainer_files(framework).items()
            if name.startswith(folder) and not any(fnmatchcase(name, f"rl_trainer/{each}") for each in inert)
        }
    )


def usage(job: Job, reading: Reading) -> Usage:
    if "unmodelled" in reading.result:
        raise Unmodelled(reading.result["unmodelled"])
    return memory.load(job.framework).read(job, reading.result)


def run_probe(job: Job, known: Reading | None = None, *, fresh: bool = False) -> Reading:
    """Probe the job's memory, unless `known` or a cached reading still holds and `fresh` is off."""
    memory.require_accelerator(job)
    probe = memory.load(job.framework).probe(job)
    inputs = [probe.module, probe.request, probe.environment, probe.image.lock_hash, code_hash(job.framework)]
    key, folder = hashing.of_value(inputs), machine.cache() / "memory"
    cached, latest = folder / f"{key}.json", folder / f"latest-{hashing.of_value(str(job))}.json"
    earlier = [] if fresh else [each for each in (known, _load(cached), _load(latest)) if each]
    if same := next((each for each in earlier if each.key == key), None):
        return same
    previous = next((each.result for each in earlier if each.lock_hash == probe.image.lock_hash), None)
    folder.mkdir(parents=True, exist_ok=True)
    reading = Reading(key, probe.image.lock_hash, _run(job, probe, previous, cached.with_suffix(".log")))
    for path in (cached, latest):
        write_atomically(path, json.dumps(asdict(reading)))
    return reading


def _load(path: Path) -> Reading | None:
    try:
        return Reading(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _run(job: Job, probe: Probe, previous: Mapping[str, Any] | None, log: Path) -> dict[str, Any]:
    python = environments.ensure(probe.image.requirements, probe.image.python, str(probe.image))
    console.say(f"Probing the memory of {job}, in the {probe.image} environment.")
    with tempfile.TemporaryDirectory(prefix="recipe-memory-") as name, log.open("wb") as output:
        folder = Path(name)
        bundle.write(job.code_files, folder / "code")
        (folder / "request.json").write_text(json.dumps({"request": probe.request, "previous": previous}))
        inherited = on_this_machine(probe.image.environment, python.parents[1])
        variables = {**inherited, **_OFFLINE, **probe.environment, "PYTHONPATH": str(folder / "code")}
        command = [str(python), "-m", probe.module, "request.json", "result.json"]
        status = subprocess.run(command, cwd=folder, env=variables, stdout=output, stderr=output).returncode
        if status:
            last = ["", *log.read_text(errors="replace").strip().splitlines()][-1]
            message = f"The probe of {job} ended with status {status}: {last.strip()[:500]}"
            fix = f"It runs the trainer's own code, so training may fail alike. Its output is in {log}."
            raise refusal("memory", message, fix)
        result: dict[str, Any] = json.loads((folder / "result.json").read_bytes())
    log.unlink(missing_ok=True)
    return result
