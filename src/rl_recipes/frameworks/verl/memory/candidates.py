"""Lists the settings that `recipe fit` tries, ordered by what each saving is known to cost. None was timed.

Packed batches, chunked log-probs and CUDA graphs are always on. Chunked log-probs also skip the prompts.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rl_recipes.base.problems import has_errors
from rl_recipes.base.settings import Settings
from rl_recipes.estimates.memory import ESTIMATE_HEADROOM, Overrides, Unmodelled
from rl_recipes.frameworks.verl import layout as verl
from rl_recipes.frameworks.verl import shadowed_keys
from rl_recipes.frameworks.verl.config import ACTOR, MODEL, ROLLOUT, load
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.memory import gpu, scope, setup, trainer
from rl_recipes.frameworks.verl.references import UnknownValue
from rl_recipes.jobs.job import Job

BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024)
BUSY_TOKENS = 8192
"""A micro-batch of this many keeps a GPU's matrix units busy."""
USUAL_LENGTH = 0.25
"""The share of its limit that a sequence is taken to fill, in judging whether a KV cache is large enough."""
CONTEXT = f"{ROLLOUT}.max_model_len"
SHARE_STEP = 0.05
_HEADROOM = ESTIMATE_HEADROOM["gpu"]


@dataclass(frozen=True)
class Savings:
    checkpointing: bool = False
    optimizer_offload: bool = False
    param_offload: bool = False
    sequence_parallel: int = 1


LADDER = (
    Savings(),
    Savings(True),
    Savings(True, True),
    Savings(True, True, True),
    *(Savings(True, True, True, ranks) for ranks in (2, 4, 8)),
)


def candidates(job: Job) -> Iterator[Overrides]:
    """Yield first the settings under which neither training nor vLLM is starved, then any that fit."""
    values, invalid = load(job.settings, job.image.schema)
    if has_errors(invalid):
        raise Unmodelled(f"{invalid[0].key} is not valid.")
    layout = Layout(job, values)
    try:
        scope.require(layout, scope.ESTIMATE)
        ladder = [each for each in LADDER if job.hardware.devices % each.sequence_parallel == 0]
        if any(_largest_budgets(layout, ladder[-1], ample=False)):  # Most hardware that is too small fails.
            for ample, savings in itertools.product((True, False), ladder):
                yield from (_changes(layout, each) for each in _largest_budgets(layout, savings, ample))
    except UnknownValue as unknown:
        raise setup.as_unmodelled(unknown) from None


def _largest_budgets(layout: Layout, savings: Savings, ample: bool) -> Iterator[Overrides]:
    """Yield the largest token budget that fits with these savings, for each tensor parallel size."""
    base = _fixed_settings(layout) | _saving_settings(layout, savings)
    longest = math.ceil(layout.sequence_tokens / savings.sequence_parallel)
    samples = layout.config[verl.TRAIN_BATCH] * layout.config[verl.GROUP]
    per_gpu = samples * layout.sequence_tokens / layout.gpus
    least = max(longest, min(BUSY_TOKENS, per_gpu) if ample else 0)
    budgets = [each for each in BUDGETS if each > least] + [math.ceil(least)]
    for ranks in (1, 2, 4, 8):
        if layout.job.hardware.per_node % ranks or layout.shape().heads % ranks:
            continue
        split = base | {f"{ROLLOUT}.tensor_model_parallel_size": ranks}
        # Unset, the context is the model's longest, and vLLM wants cache for one sequence of that.
        shorter = {} if ample else {CONTEXT: layout.config[CONTEXT] or layout.sequence_tokens}
        if not (serving := _with_vllm_share(layout, split | shorter, ample)):
            continue
        keys = [layout.config.source(each.token_budget) for each in setup.passes(layout)]
        sized = [serving | dict.fromkeys(keys, budget) for budget in budgets]
        first = bisect.bisect_left(
            sized, True, key=lambda each: not trainer.usage(_setup(layout, each)).failing(_HEADROOM)
        )
        yield from sized[first : first + 1]


def _fixed_settings(layout: Layout) -> dict[str, Any]:
    config = layout.config
    settings: dict[str, Any] = {
        **{config.source(each.dynamic): True for each in setup.passes(layout)},
        **{f"{role.model}.use_remove_padding": True for role in layout.roles()},
        f"{MODEL}.use_fused_kernels": True,
        f"{ROLLOUT}.enforce_eager": False,
        f"{ROLLOUT}.free_cache_engine": True,
    }
    if layout.has_lora:
        # vLLM can load the base model for itself. FSDP1 gathers all of that in each sync unless it is
        # `layered_summon`, which on one GPU fails.
        settings[f"{ROLLOUT}.load_format"] = "safetensors"
        if config[f"{ACTOR}.strategy"] == "fsdp":
            settings[f"{ROLLOUT}.layered_summon"] = layout.gpus > 1
    return settings


def _saving_settings(layout: Layout, savings: Savings) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for role in (each.role for each in layout.updates()):
        split = "ulysses_sequence_parallel_size"
        in_engine = savings.sequence_parallel if role is verl.CRITIC_ROLE else 1
        settings |= {
            f"{role.model}.enable_gradient_checkpointing": savings.checkpointing,
            f"{role.engine}.optimizer_offload": savings.optimizer_offload,
            f"{role.engine}.param_offload": savings.param_offload,
            f"{role.section}.{split}": savings.sequence_parallel,
            layout.config.source(f"{role.engine}.{split}"): in_engine,
        }
    return settings


def _with_vllm_share(layout: Layout, settings: dict[str, Any], ample: bool) -> dict[str, Any] | None:
    """Add vLLM's share: enough for every sequence at its limit, or else all that the trainer leaves."""
    replicas = layout.gpus // settings[f"{ROLLOUT}.tensor_model_parallel_size"]
    sequences = math.ceil(layout.config[verl.TRAIN_BATCH] * layout.config[verl.GROUP] / replicas)
    at_once = min(1024, max(256, 2 ** math.ceil(math.log2(sequences)))) if ample else 256
    settings = settings | {f"{ROLLOUT}.max_num_seqs": at_once}
    whole_gpu = _setup(layout, settings | {f"{ROLLOUT}.gpu_memory_utilization": 1.0})
    vllm, capacity = gpu.estimate_vllm(whole_gpu), gpu.capacity(whole_gpu)
    training = trainer.usage(whole_gpu).phases[0].total - capacity
    most = math.floor((1 - _HEADROOM - training / capacity) / SHARE_STEP)

    def share_steps(tokens: float) -> int:
        cache = max(tokens, whole_gpu.rollout.context) * vllm.kv_per_token
        size = vllm.weights + gpu.vllm_workspace(whole_gpu) + cache
        return math.ceil(size / capacity / SHARE_STEP)

    tokens = min(at_once, sequences) * layout.sequence_tokens
    if share_steps(tokens * USUAL_LENGTH * ample) > most:
        return None
    return settings | {
        f"{ROLLOUT}.gpu_memory_utilization": round(min(most, share_steps(tokens) + 1) * SHARE_STEP, 2)
    }


def _setup(layout: Layout, settings: Overrides) -> setup.Setup:
    return setup.of(replace(layout.job, settings=layout.job.settings | Settings.of(settings, "fit")), {})


def _changes(layout: Layout, settings: Overrides) -> Overrides:
    changes = {key: value for key, value in settings.items() if layout.config.get(key) != value}
    return changes | dict(shadowed_keys.matching_changes(layout.config, changes))
