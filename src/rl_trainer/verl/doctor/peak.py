"""The trace of `recipe memory --exact` against the memory that the same step really takes."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from verl.utils.device import get_device_name

from rl_trainer.doctor import Check, judged
from rl_trainer.verl.doctor import small
from rl_trainer.verl.doctor.small import ACTOR, ENGINES, MODEL, REF, ROLLOUT, SmallJob, as_overrides
from rl_trainer.verl.memory import measure

NAME = "peak memory"
FIX = (
    "`recipe memory` and `recipe fit` cannot be trusted for this job on this machine. Leave that much more "
    f"room by lowering {ACTOR}.ppo_max_token_len_per_gpu or the micro-batch, and watch the first steps."
)
MIB = 2**20
TOLERANCE = {"cpu": 0.05, "cuda": 0.10}
UNTRACED = {"cpu": MIB // 4, "cuda": 32 * MIB}
"""Allowed besides: a CPU counts the host's copies of the batch, and a GPU its kernels' workspaces."""
LENGTH = {"cpu": 128, "cuda": 2048}
"""Of a sequence. A GPU's are long enough that those workspaces are a small share."""
ROWS = 4
"""In a micro-batch."""

# The trace counts temporaries that compiling removes, which are a large share of so small a model's peak.
UNCOMPILED = {f"{each}.use_torch_compile": False for each in ENGINES}
_OFFLOADS = ("param_offload", "optimizer_offload", "offload_policy")
# A CPU cannot tell the host's tensors from the device's, so nothing may be offloaded, as the reference model
# always is. Its optimizer takes a GPU's path only when fused.
AS_ON_A_GPU = {
    **small.NO_REFERENCE,
    **{f"{each}.{key}": False for each in ENGINES for key in _OFFLOADS},
    **{f"{model}.enable_activation_offload": False for model in (MODEL, "critic.model")},
    **{f"{role}.optim.override_optimizer_config": "{fused:true}" for role in (ACTOR, "critic")},
}


def batches(length: int, rows: int) -> dict[str, Any]:
    """Return settings that give every pass two micro-batches of `rows` sequences of `length` tokens.

    A prompt is one token, because the trace takes the worst case, in which the head scores them all.
    """
    passes = (f"{ACTOR}.ppo_", f"{REF}.log_prob_", f"{ROLLOUT}.log_prob_", "critic.ppo_", "critic.forward_")
    return {
        "data.max_prompt_length": 1,
        "data.max_response_length": length - 1,
        f"{ROLLOUT}.prompt_length": 1,
        f"{ROLLOUT}.response_length": length - 1,
        f"{ROLLOUT}.n": 1,
        "data.train_batch_size": 2 * rows,
        **{f"{role}.ppo_mini_batch_size": 2 * rows for role in (ACTOR, "critic")},
        **{f"{each}micro_batch_size_per_gpu": rows for each in passes},
        **{f"{each}max_token_len_per_gpu": length * rows for each in (*passes, "critic.ppo_infer_")},
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes": 256,
    }


def settings() -> dict[str, Any]:
    device = get_device_name()
    return batches(LENGTH[device], ROWS) | UNCOMPILED | (AS_ON_A_GPU if device == "cpu" else {})


@contextmanager
def tracing(model: Mapping[str, Any], overrides: Sequence[str]) -> Iterator[Callable[[], dict[str, int]]]:
    """Trace in a process of its own, as a trace takes over `torch.cuda`. Yields what waits for its peaks."""
    capability = (9, 0) if get_device_name() == "cpu" else torch.cuda.get_device_capability()
    request = {"gpus": 1, "capability": capability, "model": model, "overrides": overrides}
    variables = os.environ | {"VERL_PLATFORM": "nvidia", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        request_file, result_file = Path(folder, "request.json"), Path(folder, "result.json")
        request_file.write_text(json.dumps({"request": request}))
        command = [sys.executable, "-m", "rl_trainer.verl.memory", str(request_file), str(result_file)]
        with subprocess.Popen(command, env=variables) as process:

            def peaks() -> dict[str, int]:
                if status := process.wait():
                    raise RuntimeError(f"The trace ended with status {status}.")
                phases = json.loads(result_file.read_bytes())["phases"]
                return {name: sum(parts.values()) for name, parts in phases.items()}

            try:
                yield peaks
            finally:
                process.kill()


def trace(job: SmallJob) -> AbstractContextManager[Callable[[], dict[str, int]]]:
    return tracing(job.model, [*job.overrides, *as_overrides(settings())])


def check(job: SmallJob, traced: Callable[[], Mapping[str, int]]) -> Check:
    measured = {name: peak.tensors for name, peak in measure.peaks(job.config(settings())).items()}
    expected, device = traced(), get_device_name()
    allowed = {name: TOLERANCE[device] + UNTRACED[device] / size for name, size in measured.items()}
    errors = {name: expected[name] / size - 1 for name, size in measured.items()}
    worst = max(errors, key=lambda name: abs(errors[name]) / allowed[name])
    figure = (
        f"{expected[worst] / MIB:.1f} MiB traced and {measured[worst] / MIB:.1f} measured in the worst "
        f"phase, {worst}: {errors[worst]:+.1%} (limit {allowed[worst]:.0%})."
    )
    return judged(NAME, abs(errors[worst]) <= allowed[worst], figure, FIX)
