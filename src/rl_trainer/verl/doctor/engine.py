"""`python -m rl_trainer.verl.doctor.engine REQUEST.json RESULT.jsonl`: the checks of verl's training engine.

The request has `model`, the transformers config fields of a small model; `overrides`, the job's own for
Hydra; and optionally `rated`, the device's `tflops` and `gb_per_s`. It runs with the job's variables, on one
device, without Ray.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rl_trainer.doctor import Check, attempted, skipped, speeds, stages
from rl_trainer.verl.doctor import checkpoint, numerics, peak, speed
from rl_trainer.verl.doctor.small import SmallJob
from rl_trainer.verl.memory import measure


def engine_checks(job: SmallJob) -> Iterator[Check]:
    strategy = job.config({}).actor_rollout_ref.actor.strategy
    if strategy not in ("fsdp", "fsdp2"):
        for name in (*numerics.FIXES, checkpoint.NAME, peak.NAME):
            yield skipped(name, f"It checks verl's FSDP engine, and the job uses {strategy}.")
        return
    with peak.trace(job) as traced:
        for name, check in [(numerics.ATTENTION, numerics.attention), (numerics.HEAD, numerics.head)]:
            yield attempted(name, check, job, fix=numerics.FIXES[name])
        yield attempted(checkpoint.NAME, checkpoint.check, job, fix=checkpoint.FIX)
        yield attempted(peak.NAME, peak.check, job, traced, fix=peak.FIX)


def checks(request: Mapping[str, Any]) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        yield from engine_checks(SmallJob.create(request["model"], request["overrides"], Path(folder)))
    # Last, when the trace no longer takes a core.
    yield attempted(speeds.MATRIX, speed.matrix, request.get("rated"))
    yield attempted(speeds.MEMORY, speed.memory, request.get("rated"))


if __name__ == "__main__":
    measure.join_group()
    stages.serve(checks)
    torch.distributed.destroy_process_group()
