"""Keys that verl accepts and passes over for another key. A recipe gets a reference from one to the other."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_recipes.base import schema
from rl_recipes.base.settings import Settings
from rl_recipes.frameworks.verl.config import ACTOR, MODEL, REF, ROLLOUT, Config, load
from rl_recipes.frameworks.verl.references import InvalidReference, UnknownValue
from rl_recipes.jobs.job import Job


@dataclass(frozen=True)
class ShadowedKey:
    """verl's FSDP workers read `winner` in place of `key`, unless `winner` is null."""

    key: str
    winner: str
    refines: bool = False
    """`winner` covers a part of what `key` means, so setting both is no contradiction."""


SHADOWED = (
    ShadowedKey(f"{ACTOR}.clip_ratio", f"{ACTOR}.clip_ratio_low", refines=True),
    ShadowedKey(f"{ACTOR}.clip_ratio", f"{ACTOR}.clip_ratio_high", refines=True),
    ShadowedKey(f"{ACTOR}.grad_clip", f"{ACTOR}.optim.clip_grad"),
    ShadowedKey(f"{ACTOR}.optim.clip_grad", f"{ACTOR}.optim.grad_clip"),
    ShadowedKey(f"{ACTOR}.optim.lr_scheduler_type", f"{ACTOR}.optim.warmup_style"),
    ShadowedKey(f"{ACTOR}.fsdp_config.strategy", f"{ACTOR}.strategy"),
    ShadowedKey(f"{ACTOR}.fsdp_config.dtype", f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"),
    ShadowedKey(f"{ACTOR}.use_torch_compile", f"{ACTOR}.fsdp_config.use_torch_compile"),
    ShadowedKey(f"{ACTOR}.use_remove_padding", f"{MODEL}.use_remove_padding"),
    ShadowedKey(f"{ACTOR}.use_fused_kernels", f"{MODEL}.use_fused_kernels"),
    ShadowedKey(f"{ACTOR}.rollout_n", f"{ROLLOUT}.n"),
    ShadowedKey(f"{MODEL}.lora.alpha", f"{MODEL}.lora_alpha"),
    ShadowedKey(f"{REF}.fsdp_config.strategy", f"{REF}.strategy"),
    ShadowedKey(f"{REF}.fsdp_config.dtype", f"{REF}.fsdp_config.mixed_precision.param_dtype"),
    ShadowedKey(f"{REF}.use_torch_compile", f"{REF}.fsdp_config.use_torch_compile"),
    ShadowedKey(f"{REF}.rollout_n", f"{ROLLOUT}.n"),
    ShadowedKey("critic.grad_clip", "critic.optim.clip_grad"),
    ShadowedKey("critic.optim.clip_grad", "critic.optim.grad_clip"),
    ShadowedKey("critic.optim.lr_scheduler_type", "critic.optim.warmup_style"),
    ShadowedKey("critic.fsdp.strategy", "critic.strategy"),
    ShadowedKey("critic.fsdp.dtype", "critic.fsdp.mixed_precision.param_dtype"),
    ShadowedKey("critic.model.lora.alpha", "critic.model.lora_alpha"),
    ShadowedKey("critic.rollout_n", f"{ROLLOUT}.n"),
    ShadowedKey("critic.ulysses_sequence_parallel_size", "critic.fsdp.ulysses_sequence_parallel_size"),
    ShadowedKey("critic.ppo_max_token_len_per_gpu", "critic.ppo_infer_max_token_len_per_gpu"),
    ShadowedKey("critic.forward_max_token_len_per_gpu", "critic.ppo_infer_max_token_len_per_gpu"),
)
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def links(job: Job, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return the references that make a recipe's keys take effect, over the runner's other `defaults`."""
    asked = [each for each in SHADOWED if each.key in job.declared]
    if not asked or job.declared.get("model_engine", "dp") != "dp":
        return {}
    config, invalid = load(Settings.of(defaults, "the runner") | job.declared, job.image.schema)
    usual = schema.defaults(job.image.schema)
    found: dict[str, str] = {}
    for shadow in SHADOWED:
        if shadow.winner in job.declared or shadow.key in {problem.key for problem in invalid}:
            continue
        try:
            is_needed = is_passed_over(config, shadow, job.declared)
        except (UnknownValue, InvalidReference):  # Such as a variable, which only the trainer can resolve.
            is_needed = shadow in asked and usual[shadow.winner] is not None
        if is_needed:
            found.setdefault(shadow.winner, f"${{{shadow.key}}}")
    return found


def is_passed_over(config: Config, shadow: ShadowedKey, declared: Container[str]) -> bool:
    """Tell whether one of the `declared` keys gives the key a value, and verl runs with another."""
    setter = config.setter(shadow.key, declared)
    if setter is None or (shadow.refines and shadow.winner in config.settings):
        return False
    if setter == "critic.ppo_max_token_len_per_gpu" and not config["trainer.use_v1"]:
        return False  # The older trainer gives the critic's update this budget.
    asked, actual = (config[key] for key in (shadow.key, shadow.winner))
    return actual is not None and _canonical(asked) != _canonical(actual)


def matching_changes(config: Config, changes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values that keep a job's shadowed keys equal to the keys that `changes` sets."""
    for shadow in SHADOWED:
        if shadow.key in config.settings and shadow.key not in changes:
            with suppress(UnknownValue):
                if winner := config.setter(shadow.winner, changes):
                    yield shadow.key, changes[winner]


def _canonical(value: Any) -> Any:
    return _SHORT_DTYPES.get(value, value) if isinstance(value, str) else value
