"""verl on GPUs, behind the interface of `rl_recipes.memory`.

setup       the settings that bear on memory, read from the job
scope       those that are outside a method's reach
trainer     the estimate of what the training process holds
gpu         the rest of the GPU: vLLM's share, and the allowance for overhead
traced      the exact method
candidates  what `recipe fit` tries
"""

from collections.abc import Mapping
from typing import Any, Final

from rl_recipes.estimates.memory import Probe
from rl_recipes.estimates.usage import Usage
from rl_recipes.frameworks.verl.memory import gpu, scope, setup, traced, trainer
from rl_recipes.frameworks.verl.memory.candidates import candidates
from rl_recipes.jobs.job import Job

__all__ = ["EXACT_METHOD", "INERT_CODE", "candidates", "estimate", "probe", "read"]

EXACT_METHOD: Final = "traced"
INERT_CODE: tuple[str, ...] = ("verl/cpu/*", "verl/schema*", "verl/report.py", "verl/export*")
INERT_CODE += ("verl/agents/*", "verl/checkpoints.py", "verl/nodes.py", "verl/doctor/*")


def estimate(job: Job, *, shortest: bool = False) -> Usage:
    return trainer.usage(setup.of(job, scope.ESTIMATE, shortest=shortest))


def probe(job: Job) -> Probe:
    return traced.probe(job, setup.of(job, scope.TRACE))


def read(job: Job, result: Mapping[str, Any]) -> Usage:
    engine = gpu.Engine(result["vllm"]["weights"], result["vllm"]["kv_bytes_per_token"])
    return gpu.usage(setup.of(job, scope.TRACE), "traced", result["phases"], engine, result["substitutes"])
