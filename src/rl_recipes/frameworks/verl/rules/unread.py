"""Keys that verl accepts and then does not act on, where the user would believe that it did."""

from collections.abc import Iterator
from dataclasses import replace

from rl_recipes import overrides, schema
from rl_recipes.frameworks.verl.config import ACTOR, REF, ROLLOUT
from rl_recipes.frameworks.verl.layout import CRITIC_UPDATE, CRITIC_VALUES, Layout
from rl_recipes.frameworks.verl.rules.wording import leaf, setting
from rl_recipes.problems import Problem, show

# A key, and the one that verl's FSDP workers read in its place.
SHADOWED = (
    (f"{ACTOR}.grad_clip", f"{ACTOR}.optim.clip_grad"),
    (f"{ACTOR}.fsdp_config.strategy", f"{ACTOR}.strategy"),
    (f"{ACTOR}.fsdp_config.dtype", f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"),
    (f"{ACTOR}.use_remove_padding", "actor_rollout_ref.model.use_remove_padding"),
    (f"{REF}.fsdp_config.strategy", f"{REF}.strategy"),
    (f"{REF}.fsdp_config.dtype", f"{REF}.fsdp_config.mixed_precision.param_dtype"),
    ("critic.grad_clip", "critic.optim.clip_grad"),
    ("critic.fsdp.strategy", "critic.strategy"),
    ("critic.fsdp.dtype", "critic.fsdp.mixed_precision.param_dtype"),
    ("critic.ulysses_sequence_parallel_size", "critic.fsdp.ulysses_sequence_parallel_size"),
    ("critic.ppo_max_token_len_per_gpu", CRITIC_VALUES.token_budget),
    ("critic.forward_max_token_len_per_gpu", CRITIC_VALUES.token_budget),
    (f"{ACTOR}.rollout_n", f"{ROLLOUT}.n"),
    ("critic.rollout_n", f"{ROLLOUT}.n"),
)
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def setting_takes_effect(layout: Layout, pair: tuple[str, str]) -> Iterator[Problem]:
    config, (key, winner) = layout.config, pair
    if key not in config.settings or (key.startswith("critic.") and not layout.has_critic):
        return
    asked, actual = (_SHORT_DTYPES.get(config[each], config[each]) for each in pair)
    if asked != actual and config["trainer.use_v1"]:
        message = f"verl does not read this {leaf(key)}. It reads {winner}, which is {show(actual)}."
        yield config.problem(key, message, setting({winner: config[key]}), "warning")


def clip_ratio_takes_effect(layout: Layout) -> Iterator[Problem]:
    config, key = layout.config, f"{ACTOR}.clip_ratio"
    sides = (f"{key}_low", f"{key}_high")
    if not any(side in config.settings for side in sides) and config[key] != config[sides[0]]:
        message = f"clip_ratio gives way to clip_ratio_low and clip_ratio_high, which are {config[sides[0]]}."
        yield config.problem(key, message, setting(dict.fromkeys(sides, config[key])), "warning")


def prefix_suits_hydra(layout: Layout) -> Iterator[Problem]:
    """In a recipe, the runner spells the command line itself."""
    job = layout.job
    keys, defaults = job.image.schema, schema.defaults(job.image.schema)
    for override in map(overrides.parse, job.typed.get("overrides", ()) if job.recipe is None else ()):
        key, is_scalar = override.key, not isinstance(override.value, dict | list)
        if not schema.allows(keys, key) or job.settings.get("model_engine", "dp") != "dp":
            continue
        if schema.is_added(keys, key) and not override.prefix:
            message = "verl's config file lacks this key, so Hydra refuses it without a +."
        elif override.prefix == "+" and is_scalar and not schema.is_added(keys, key) and defaults.get(key):
            message = "verl's config file has this key, so Hydra refuses it with a single +."
        else:
            continue
        yield job.settings.problem(key, message, f"Write {replace(override, prefix='++')}.", "warning")


def critic_batches_as_asked(layout: Layout) -> Iterator[Problem]:
    config = layout.config
    if not layout.has_critic or config[CRITIC_UPDATE.dynamic] or not config["trainer.use_v1"]:
        return
    micro = config[CRITIC_UPDATE.micro_batch]
    if micro and config[CRITIC_VALUES.dynamic]:
        sizes = {f"critic.fsdp.{prefix}micro_batch_size_per_gpu": micro for prefix in ("", "infer_")}
        yield config.problem(
            CRITIC_UPDATE.micro_batch,
            f"verl does not pass this size to the critic's engine, which packs "
            f"{config[CRITIC_VALUES.token_budget]} tokens into each micro-batch instead.",
            setting({CRITIC_VALUES.dynamic: False, **sizes}),
            "warning",
        )
