"""`python -m gpu_suite.worker DESCRIPTOR`: reads a case from each line of input, and answers there."""

import gc
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch
import torch.cuda.nccl

from gpu_suite import gpu_tests
from rl_trainer.doctor import log_error

VERSIONS = ("torch", "triton", "transformers", "verl", "peft", "accelerate", "tensordict")
ON_GPU = os.environ["VERL_PLATFORM"] != "cpu"


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), **{name: version(name) for name in VERSIONS}}
    if not ON_GPU:
        return {"device": "CPU", "versions": versions}
    versions |= {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        versions["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    card = torch.cuda.get_device_properties(0)
    return {"device": card.name, "device_bytes": card.total_memory, "versions": versions}


def failure(error: Exception) -> dict[str, Any]:
    return {"state": "failed", "reason": log_error(error)}


def outcome(case: Mapping[str, Any]) -> dict[str, Any]:
    if case["kind"] == "tests":  # Their own conftest chooses verl's platform, so verl is not imported yet.
        return gpu_tests.run(on_gpu=ON_GPU)

    try:
        from gpu_suite import cases
        from rl_trainer.verl.memory import measure

        if not torch.distributed.is_initialized():
            measure.join_group()
    except Exception as error:
        return failure(error) | {"fatal": True}  # Every other case would spend its time to end the same way.
    gc.collect()
    torch.cuda.empty_cache()
    return cases.KINDS[case["kind"]](**case["arguments"])


def main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # A child that held it would hide this process's crash.
    with os.fdopen(descriptor, "w") as answers:
        if ON_GPU and not torch.cuda.is_available():
            reason = "torch finds no GPU. `hatch run ci/gpu rehearse` needs none."
            print(json.dumps({"state": "failed", "reason": reason, "fatal": True}), file=answers)
            return
        about = machine()
        for line in sys.stdin:
            case = json.loads(line)
            print(f"== {case['name']}")
            try:
                answer = outcome(case)
            except Exception as error:
                answer = failure(error)
            print(json.dumps({**answer, "machine": about}), file=answers, flush=True)


if __name__ == "__main__":
    main()
