"""Adds vLLM's share and the runtime's overhead to the training process, whichever method sized that."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from rl_recipes.estimates.usage import BFLOAT16, FLOAT32, GIB, Parts, Phase, Usage
from rl_recipes.frameworks.verl.memory import tensors
from rl_recipes.frameworks.verl.memory.setup import Setup

# Allowances for what no trace sees. They are round figures, and have not been measured on a GPU.
CONTEXT = 0.75 * GIB
"""CUDA's context, kernels and library workspaces, in each process."""
NCCL = 0.75 * GIB
GRAPHS = 0.5 * GIB
"""vLLM's CUDA graphs, which stay while it sleeps."""
FRAGMENTATION = 0.05

_PROCESSES = 2  # The trainer's and vLLM's.
SAMPLER_BYTES = BFLOAT16 + 4 * FLOAT32
"""For each logit that vLLM samples from: itself, and float32 logits, log-probs, probabilities and noise."""

PHASES = ("rollout", "log-probs", "critic update", "actor update", "weight sync")
_UNCALIBRATED = "GPU figures are uncalibrated: they have not been compared with a real GPU."


@dataclass(frozen=True)
class VllmBytes:
    """What vLLM takes on one GPU."""

    weights: float
    kv_per_token: float


def estimate_vllm(setup: Setup) -> VllmBytes:
    shape, ranks, size = setup.shape, setup.rollout.tensor_parallel, setup.rollout.dtype_bytes
    per_kv_head = 2 * shape.layers * shape.head_dim  # A key and a value in each layer.
    kv_heads = max(1, shape.kv_heads / ranks)  # With more ranks than heads, each rank holds a copy of one.
    copied_parameters = per_kv_head * shape.hidden * (kv_heads - shape.kv_heads / ranks)
    return VllmBytes((shape.parameters / ranks + copied_parameters) * size, per_kv_head * kv_heads * size)


def usage(
    setup: Setup,
    method: Literal["estimate", "traced"],
    training: Mapping[str, Parts],
    vllm: VllmBytes,
    notes: Iterable[str] = (),
    host: float | None = None,
) -> Usage:
    """Return the whole GPU's usage, given what the training process holds in each phase."""
    return Usage(
        method=method,
        limit_gib=capacity(setup) / GIB,
        phases=tuple(_phase(setup, name, training[name], vllm) for name in PHASES if name in training),
        rollout_weights=vllm.weights,
        kv_bytes_per_token=vllm.kv_per_token,
        host=host,
        notes=(*notes, _UNCALIBRATED),
    )


def capacity(setup: Setup) -> float:
    return (setup.hardware.device.memory_gib or 0) * GIB


def vllm_workspace(setup: Setup) -> float:
    """Return the bytes that vLLM sets aside at its start, before the rest of its share becomes KV cache."""
    rollout, shape = setup.rollout, setup.shape
    width = tensors.inference_width(shape, tensor_parallel=rollout.tensor_parallel)
    forward = rollout.batched_tokens * width * rollout.dtype_bytes
    sampling = rollout.max_sequences * shape.vocab * SAMPLER_BYTES
    return max(forward, sampling) + GRAPHS * rollout.cuda_graphs


def _phase(setup: Setup, name: str, training: Parts, vllm: VllmBytes) -> Phase:
    rollout, parts, refusal = setup.rollout, Counter(training), None
    communicators = (setup.hardware.devices > 1) + (rollout.tensor_parallel > 1)
    fragments = FRAGMENTATION * sum(training.values())
    parts["overhead"] = round(_PROCESSES * CONTEXT + NCCL * communicators + fragments)
    if name == "rollout" or not rollout.sleeps:
        workspace = 0 if setup.shortest else vllm_workspace(setup)
        cache = rollout.share * capacity(setup) - vllm.weights - workspace
        parts.update({"weights": vllm.weights, "activations": workspace, "kv_cache": max(0, cache)})
        refusal = _why_vllm_refuses(setup, vllm, cache) if name == "rollout" else None
    else:
        parts["overhead"] += round(GRAPHS * rollout.cuda_graphs)
        parts["weights"] += round(vllm.weights) if name == "weight sync" else 0
    return Phase(name, parts, refusal)


def _why_vllm_refuses(setup: Setup, vllm: VllmBytes, cache: float) -> str | None:
    """vLLM does not start unless its cache holds one sequence of `max_model_len`."""
    rollout = setup.rollout
    needed = min(rollout.context, setup.shape.sliding_window or rollout.context) * vllm.kv_per_token
    if cache >= needed:
        return None
    return (
        f"gpu_memory_utilization={rollout.share} gives vLLM {rollout.share * capacity(setup) / GIB:.1f} GiB. "
        f"With {vllm.weights / GIB:.1f} GiB of weights, that leaves {max(0, cache) / GIB:.1f} GiB of "
        f"KV cache, and one sequence of max_model_len ({rollout.context:,} tokens) takes {needed / GIB:.2f}."
    )
