"""The instant estimate: what stays resident, plus the buffers that are alive at each program's peak.

The terms and their counts are read from the compiler's buffer assignments, for the fitted settings of
benchmarks/tpu_memory/grid.py and for Gemma 3 1B at full depth.
"""

from dataclasses import dataclass

from rl_recipes.estimates.usage import GIB, Part, Phase, Usage
from rl_recipes.frameworks.tunix.memory import workload
from rl_recipes.frameworks.tunix.memory.workload import Workload
from rl_recipes.jobs.job import Job

Parts = dict[Part, float]

_NOTES = (
    "Tunix pads every sequence to its limit, so short responses save nothing.",
    "Near the limit the compiler recomputes activations by itself, which only --exact sees.",
)


def estimate(job: Job, *, shortest: bool = False) -> Usage:
    """Shapes are static, so the least that a run can use is what the compiler cannot recompute away."""
    work = workload.of(job)
    names = [name for name in _MOMENTS if name != "log-probs" or work.has_reference_pass]
    return Usage(
        method="estimate",
        limit_gib=work.limit_gib,
        phases=tuple((_floor if shortest else phase)(name, work) for name in names),
        rollout_weights=work.rollout_weights,
        kv_bytes_per_token=work.kv_bytes_per_token,
        host=work.host,
        notes=_NOTES,
    )


def phase(name: str, work: Workload) -> Phase:
    peak = max(_MOMENTS[name](work), key=lambda parts: sum(parts.values()))
    return Phase(name, _add(work.resident, peak, {"overhead": work.overhead}))


def _floor(name: str, work: Workload) -> Phase:
    unavoidable: dict[str, Parts] = {
        "rollout": {"kv_cache": _cache(work)},
        "actor update": {"logits": 4 * _logits(work, work.train)},
    }
    return Phase(name, _add(work.resident, unavoidable.get(name, {})))


def _add(*groups: Parts) -> Parts:
    return {part: sum(group.get(part, 0) for group in groups) for each in groups for part in each}


@dataclass(frozen=True)
class _Layer:
    """The bytes on one chip of a decoder layer's three large activations."""

    scores: float
    """Tunix's attention is not fused, so this grows with the square of the length."""
    feed_forward: float
    residual: float

    @classmethod
    def of(cls, work: Workload, sequences: int, queries: int, keys: int) -> "_Layer":
        shape, per_column = work.shape, sequences / work.fsdp * queries * work.width
        return cls(
            scores=per_column * keys * shape.heads / work.tp,
            feed_forward=per_column * shape.intermediate / work.tp,
            residual=per_column * shape.hidden,
        )

    @property
    def forward(self) -> float:
        return max(self.scores, 2 * self.feed_forward) + self.residual

    @property
    def saved(self) -> float:
        """For the backward pass, by a layer that is not recomputed."""
        return 1.5 * self.scores + 2 * self.feed_forward + 3 * self.residual

    @property
    def backward(self) -> float:
        return max(4 * self.scores, self.saved + 2 * self.feed_forward)


def _cache(work: Workload) -> float:
    return work.rollout / work.fsdp * work.cache_length * work.kv_bytes_per_token


def _logits(work: Workload, sequences: int) -> float:
    """How many a chip holds at once."""
    return sequences / work.fsdp * (work.chunk or work.response) * work.shape.vocab / work.tp


def _scored_logits(work: Workload, sequences: int, length: int, copies: int) -> float:
    """The bytes at the head's peak, where each logit takes `copies` bytes beside its float32 value."""
    count = _logits(work, sequences)
    if work.chunk:
        is_fused = work.width == 2 and 4 * count < 160 * 2**20  # A small float32 copy never reaches HBM.
        return (copies + (0 if is_fused else 4)) * count
    whole = _whole_length_logits(work, sequences, length)
    return max((copies + 4) * count, whole, whole / 2 + 4 * count)


def _whole_length_logits(work: Workload, sequences: int, length: int) -> float:
    """Logits that the code computes and then slices off. The compiler usually never makes them.

    With many tokens on a long fsdp ring, though, it overlaps the head's gather with the product, and that
    loop needs the whole result twice.
    """
    tokens = sequences / work.fsdp * length
    overlapped = work.fsdp > 2 and tokens >= 4096
    return 2 * work.width * tokens * work.shape.vocab / work.tp if overlapped else 0


def _head(work: Workload, *, transposed: bool = False) -> float:
    """The output matrix as the product needs it: gathered over fsdp, in bfloat16, and perhaps transposed."""
    is_copied = work.fsdp > 1 or work.width > 2 or transposed
    return 2 * work.shape.vocab * work.shape.hidden / work.tp if is_copied else 0


def _gathered_layers(work: Workload) -> float:
    shape = work.shape
    embeddings = shape.vocab * shape.hidden * (1 if shape.tied_embeddings else 2)
    return 2 * (shape.parameters - embeddings) / work.tp if work.fsdp > 1 else 0


def _rollout(work: Workload) -> list[Parts]:
    # The sampler makes each empty cache whole on the first chip, and prefill takes its shards from it.
    unsplit = work.rollout * work.cache_length * work.whole_kv_bytes_per_token if work.chips > 1 else 0
    prefill: Parts = {"kv_cache": _cache(work) + unsplit}
    layer = _Layer.of(work, work.rollout, work.prompt, work.cache_length)
    # Only Tunix's Gemma drops the prompt's positions before its head.
    logits = 0 if work.is_gemma else _whole_length_logits(work, work.rollout, work.prompt)
    # For a v5e, the compiler lifts the gathers of all layers out of the decoding loop.
    hoisted = _gathered_layers(work) if work.generation == "v5e" else 0
    return [
        prefill | {"activations": layer.forward},
        prefill | {"weights": _head(work), "logits": logits},
        {"kv_cache": _cache(work), "weights": _head(work) + hoisted},
    ]


def _log_probs(work: Workload) -> list[Parts]:
    length = work.prompt + work.response
    logits = _scored_logits(work, work.logps, length, copies=2 if work.width == 2 else 0)
    return [
        {"weights": _head(work), "activations": _Layer.of(work, work.logps, length, length).forward},
        {"weights": _head(work), "logits": logits},
    ]


def _update(work: Workload) -> list[Parts]:
    shape, length = work.shape, work.prompt + work.response
    layer = _Layer.of(work, work.train, length, length)
    saved = 2 * layer.residual / work.tp if work.remat else layer.saved
    logits = _scored_logits(work, work.train, length, copies=work.width)
    # The head's gradient is whole along fsdp until it is scattered, and chunks add to it one by one.
    head_gradient = 0 if work.lora else work.width * shape.vocab * shape.hidden / work.tp
    moments: list[Parts] = [
        {
            "activations": shape.layers * saved,
            "logits": logits,
            "weights": _head(work, transposed=bool(work.chunk)),
            "gradients": head_gradient if work.chunk else 0,
        },
        {"activations": (shape.layers - 1) * saved + layer.backward, "gradients": head_gradient},
        {"activations": layer.backward, "gradients": work.trained + head_gradient * (work.fsdp > 1)},
    ]
    return [_add(moment, _prefetched(work, moment)) for moment in moments]


def _prefetched(work: Workload, moment: Parts) -> Parts:
    """For a v6e, the scheduler spends spare memory on gathering layers long before their use."""
    spare = 0.75 * work.limit_gib * GIB - work.overhead - sum(_add(work.resident, moment).values())
    early = 2.5 * _gathered_layers(work) * (1 - 2 / work.shape.layers)
    return {"weights": max(min(early, spare), 0)} if work.generation == "v6e" else {}


_MOMENTS = {"rollout": _rollout, "log-probs": _log_probs, "actor update": _update}
