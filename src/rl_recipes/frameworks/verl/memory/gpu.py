"""The whole GPU: the training process, from either method, beside vLLM's share and the runtime's overhead."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from rl_recipes.estimates.usage import GIB, Part, Phase, Usage
from rl_recipes.frameworks.verl.memory.setup import Setup

# Allowances for what no trace sees. They are round figures, and have not been measured on a GPU.
CONTEXT = 0.75 * GIB
"""CUDA's context, kernels and library workspaces, in each process."""
NCCL = 0.75 * GIB
GRAPHS = 0.5 * GIB
"""vLLM's CUDA graphs, which stay while it sleeps."""
FRAGMENTATION = 0.05
SAMPLER_BYTES = 18
"""For each logit that vLLM samples from: itself, and float32 logits, log-probs, probabilities and noise."""

PHASES = ("rollout", "log-probs", "critic update", "actor update", "weight sync")
_UNCALIBRATED = "GPU figures are uncalibrated: they have not been compared with a real GPU."


@dataclass(frozen=True)
class Engine:
    """vLLM's bytes on one GPU."""

    weights: float
    kv_per_token: float


def usage(
    setup: Setup,
    method: Literal["estimate", "traced"],
    training: Mapping[str, Mapping[Part, float]],
    engine: Engine,
    notes: Iterable[str] = (),
    host: float | None = None,
) -> Usage:
    return Usage(
        method=method,
        limit_gib=capacity(setup) / GIB,
        phases=tuple(_phase(setup, name, training[name], engine) for name in PHASES if name in training),
        rollout_weights=engine.weights,
        kv_bytes_per_token=engine.kv_per_token,
        host=host,
        notes=(*notes, _UNCALIBRATED),
    )


def capacity(setup: Setup) -> float:
    return (setup.hardware.device.memory_gib or 0) * GIB


def workspace(setup: Setup) -> float:
    """What vLLM's start-up profile sets aside before it gives the rest of its share to the KV cache."""
    rollout, shape = setup.rollout, setup.shape
    widths = 3 * shape.intermediate / rollout.tensor_parallel + 4 * shape.hidden
    forward = rollout.batched_tokens * widths * rollout.dtype
    return max(forward, rollout.max_sequences * shape.vocab * SAMPLER_BYTES) + GRAPHS * rollout.cuda_graphs


def _phase(setup: Setup, name: str, training: Mapping[Part, float], engine: Engine) -> Phase:
    rollout, parts, refusal = setup.rollout, Counter(training), None
    communication = NCCL * ((setup.hardware.devices > 1) + (rollout.tensor_parallel > 1))
    parts["overhead"] = round(2 * CONTEXT + communication + FRAGMENTATION * sum(training.values()))
    if name == "rollout" or not rollout.sleeps:
        share, working = rollout.share * capacity(setup), 0 if setup.shortest else workspace(setup)
        cache = share - engine.weights - working
        parts.update({"weights": engine.weights, "activations": working, "kv_cache": max(0, cache)})
        refusal = _refusal(setup, engine, cache) if name == "rollout" else None
    else:
        parts["overhead"] += round(GRAPHS * rollout.cuda_graphs)
        parts["weights"] += round(engine.weights) if name == "weight sync" else 0
    return Phase(name, parts, refusal)


def _refusal(setup: Setup, engine: Engine, cache: float) -> str | None:
    """vLLM does not start unless its cache holds one sequence of `max_model_len`."""
    rollout = setup.rollout
    needed = min(rollout.context, setup.shape.sliding_window or rollout.context) * engine.kv_per_token
    if cache >= needed:
        return None
    return (
        f"gpu_memory_utilization={rollout.share} gives vLLM {rollout.share * capacity(setup) / GIB:.1f} GiB. "
        f"With {engine.weights / GIB:.1f} GiB of weights, that leaves {max(0, cache) / GIB:.1f} GiB of "
        f"KV cache, and one sequence of max_model_len ({rollout.context:,} tokens) takes {needed / GIB:.2f}."
    )
