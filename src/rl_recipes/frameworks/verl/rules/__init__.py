"""The rules that tie verl's settings to each other, to the hardware and to the model.

A rule is a generator of problems. It takes the job's `Layout` and, if its row names a source of subjects,
one subject at a time, such as a role. It reads the config without caution: a value that the schema refused
raises `UnknownValue`, which ends that rule for that subject and no other.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from rl_recipes.base.problems import Problem
from rl_recipes.frameworks.verl import shadowed_keys
from rl_recipes.frameworks.verl.layout import Layout, UnknownShape
from rl_recipes.frameworks.verl.references import UnknownValue
from rl_recipes.frameworks.verl.rules import (
    algorithm,
    batches,
    devices,
    ignored,
    ignored_keys,
    lengths,
    overlong,
    parallel,
    pools,
    prefixes,
    rewards,
    saving,
)

Rule = Callable[..., Iterator[Problem]]
Subjects = Callable[[Layout], Iterable[Any]] | None

# Each problem of these names a key that verl would ignore.
IGNORED_KEY_RULES: tuple[tuple[Rule, Subjects], ...] = (
    (ignored.setting_is_not_shadowed, lambda _: shadowed_keys.SHADOWED),
    (ignored.setting_is_read, lambda _: ignored_keys.IGNORED_KEYS),
    (ignored.validation_samples_as_asked, None),
    (ignored.correction_reaches_the_loss, None),
    (ignored.critic_batches_as_asked, None),
)
RULES: tuple[tuple[Rule, Subjects], ...] = (
    (devices.rollout_suits_hardware, None),
    (devices.trainer_suits_hardware, None),
    (devices.cpu_has_its_trainer, None),
    (devices.cpu_has_its_strategy, Layout.roles),
    (devices.triton_head_can_run, None),
    (devices.rollout_dtype_suits_gpu, Layout.engines),
    (devices.training_dtype_suits_gpu, Layout.roles),
    (devices.rollout_dtype_suits_model, None),
    (devices.strategy_matches_model_engine, Layout.roles),
    (devices.attention_exists, Layout.roles),
    (devices.attention_suits_gpu, Layout.roles),
    (devices.image_supports_gpu, None),
    (devices.image_compiles_flashinfer, Layout.engines),
    (devices.image_has_weight_sender, None),
    (devices.image_has_attention, Layout.roles),
    (devices.image_has_package, lambda _: devices.PACKAGES),
    (parallel.replicas_fill_gpus, Layout.engines),
    (parallel.tensor_parallel_splits_heads, None),
    (parallel.no_pipeline_parallel, Layout.engines),
    (parallel.expert_parallel_spans_replica, Layout.engines),
    (parallel.expert_parallel_has_experts, None),
    (parallel.shards_fill_gpus, Layout.roles),
    (parallel.sequence_parallel_fills_gpus, Layout.roles),
    (parallel.sequence_parallel_splits_heads, Layout.roles),
    (parallel.sequence_parallel_is_packed, Layout.roles),
    (batches.dynamic_flags_agree, None),
    (batches.micro_batch_is_set, batches.sized_passes),
    (batches.batch_splits_over_gpus, None),
    (batches.batch_holds_mini_batches, Layout.updates),
    (batches.mini_batch_splits_over_gpus, Layout.updates),
    (batches.micro_batch_divides_share, Layout.passes),
    (batches.batch_holds_generation_batches, None),
    (batches.batch_splits_over_agent_workers, None),
    (lengths.budget_holds_a_sequence, Layout.passes),
    (lengths.context_holds_a_sequence, None),
    (lengths.lengths_fit_model_positions, None),
    (lengths.rollout_keeps_whole_prompts, None),
    (lengths.scheduler_has_a_token_per_sequence, Layout.engines),
    (lengths.teacher_context_holds_a_sequence, Layout.teachers),
    (algorithm.group_gives_a_baseline, None),
    (algorithm.rollout_samples, None),
    (algorithm.estimator_runs_in_trainer, None),
    (algorithm.resampling_keeps_rows_together, None),
    (algorithm.loss_has_a_fixed_scale, Layout.updates),
    (algorithm.coupled_key_is_set, lambda _: algorithm.COUPLINGS),
    (algorithm.critic_has_a_model, None),
    (algorithm.learning_rate_is_not_zero, Layout.updates),
    (algorithm.lora_rank_suits_engines, None),
    (algorithm.adapted_embeddings_can_train, None),
    (algorithm.resume_path_names_a_step, None),
    (rewards.result_has_a_score, None),
    (rewards.filter_has_a_metric, None),
    (rewards.filter_metric_is_returned, None),
    (rewards.filter_has_rewards_in_time, None),
    (rewards.gdpo_keys_are_returned, None),
    (rewards.own_manager_is_named, None),
    (rewards.reward_model_can_score, None),
    (overlong.keys_are_read, None),
    (overlong.penalty_is_not_an_argument, None),
    (overlong.penalty_has_its_manager, None),
    (overlong.penalty_is_complete, None),
    (pools.engine_is_named, Layout.engines),
    (pools.pool_has_gpus, None),
    (pools.teacher_is_named, Layout.teachers),
    (pools.teachers_fill_pool, None),
    (pools.separate_rollout_keeps_step, None),
    (pools.hardware_holds_every_pool, None),
    (saving.checkpoint_is_saved, saving.roles),
    (saving.checkpoint_can_be_resumed, saving.roles),
    (saving.older_checkpoint_outlasts_a_save, saving.roles),
    (saving.retry_keeps_progress, saving.roles),
    (prefixes.prefix_suits_hydra, None),
    *IGNORED_KEY_RULES,
)


def check(layout: Layout, rules: Iterable[tuple[Rule, Subjects]] = RULES) -> list[Problem]:
    """Apply each rule to each of its subjects, and return the problems in the order of the rules."""
    # Many defaults repeat one key, so several subjects can fail through it. That is one mistake.
    found: dict[tuple[Rule, str], Problem] = {}
    skipped: dict[Rule, str] = {}
    for rule, subjects in rules:
        for arguments in _argument_lists(layout, subjects):
            try:
                for problem in rule(*arguments):
                    found.setdefault((rule, problem.key), problem)
            except UnknownShape as unknown:
                skipped[rule] = str(unknown)
            except UnknownValue:
                continue
    return [*found.values(), *_skipped_rules_warning(skipped)]


def _argument_lists(layout: Layout, subjects: Subjects) -> Iterator[tuple[Any, ...]]:
    if subjects is None:
        yield (layout,)
        return
    with suppress(UnknownValue):
        for subject in subjects(layout):
            yield layout, subject


def _skipped_rules_warning(models: dict[Rule, str]) -> Iterator[Problem]:
    if models:
        rules = "; ".join(rule.__name__.replace("_", " ") for rule in models)
        yield Problem(
            key="model",
            message=f"The shape of {' and '.join(sorted(set(models.values())))} is unknown, "
            f"so these rules were skipped: {rules}.",
            fix="Check again with the hub in reach, or pass --model a folder with its config.json.",
            severity="warning",
        )
