"""Keys that verl accepts and never acts on, and that no other key stands in for."""

from collections.abc import Callable
from dataclasses import dataclass

from rl_recipes.frameworks.verl.config import ACTOR, MODEL, ROLLOUT
from rl_recipes.frameworks.verl.layout import Layout


@dataclass(frozen=True)
class IgnoredKey:
    """While `when` holds, no value of `key` differs in effect from its default."""

    key: str
    why: str
    advice: str = ""
    when: Callable[[Layout], bool] = lambda _: True


def _fsdp(layout: Layout) -> bool:
    return bool(layout.config["model_engine"] == "dp")


def _default_trainer(layout: Layout) -> bool:
    return bool(layout.config["trainer.use_v1"])


def _older_trainer(layout: Layout) -> bool:
    return not layout.config["trainer.use_v1"]


def _refills(layout: Layout) -> bool:
    return layout.refills_groups and layout.config["data.gen_batch_size"] != 1


def _cuts_prompts_otherwise(layout: Layout) -> bool:
    config = layout.config
    is_usual = not config["data.filter_overlong_prompts"] and not config["data.custom_cls.path"]
    return is_usual and config["data.truncation"] != "left"


def _registered_manager(layout: Layout) -> bool:
    return bool(layout.config["reward.reward_manager.source"] != "importlib")


_NOTHING = "Nothing in verl reads it."
_NOT_FSDP = "verl's FSDP engine does not read it."
_ONLY_OLDER = "Only verl's older trainer reads it."
_USE_OLDER = "Or choose that trainer with trainer.use_v1=false."
_ONLY_DEFAULT = "verl's older trainer does not read it."
_USE_DEFAULT = "Or choose the default trainer with trainer.use_v1=true."

# Megatron's LoRA keys, and FSDP's key for the same thing where it has one.
_MEGATRON_LORA = {
    "adapter_path": "lora_adapter_path",
    "exclude_modules": "exclude_modules",
    "target_modules": "target_modules",
    **dict.fromkeys(["type", "dtype", "dropout", "dropout_position", "a2a_experimental"]),
    **dict.fromkeys(["lora_A_init_method", "lora_B_init_method"]),
    **dict.fromkeys(["freeze_vision_model", "freeze_vision_projection", "freeze_language_model"]),
}

IGNORED_KEYS = (
    IgnoredKey(
        f"{ROLLOUT}.repetition_penalty", "verl's agent loops ask the engine for 1.0 in every request."
    ),
    IgnoredKey(f"{ROLLOUT}.do_sample", "The rollout always samples, at rollout.temperature."),
    IgnoredKey(f"{ROLLOUT}.over_sample_rate", _NOTHING),
    IgnoredKey(f"{ROLLOUT}.multi_stage_wake_up", _NOTHING),
    IgnoredKey(f"{ROLLOUT}.multi_turn.num_repeat_rollouts", _NOTHING, f"The size of a group is {ROLLOUT}.n."),
    IgnoredKey("actor_rollout_ref.nccl_timeout", _NOT_FSDP, when=_fsdp),
    IgnoredKey("data.tokenizer", _NOTHING, f"Name a tokenizer with {MODEL}.tokenizer_path."),
    IgnoredKey(
        "data.reward_fn_key",
        "verl's reward managers always read the column data_source.",
        "Give the column that name.",
        _registered_manager,
    ),
    IgnoredKey(
        "data.truncation",
        "verl always cuts a long prompt from the left.",
        "To leave such prompts out, set data.filter_overlong_prompts=true.",
        _cuts_prompts_otherwise,
    ),
    IgnoredKey(
        "data.gen_batch_size", "verl fetches prompts one at a time where it refills groups.", when=_refills
    ),
    IgnoredKey(f"{ACTOR}.freeze_vision_tower", f"{_NOT_FSDP} The vision tower would be trained."),
    IgnoredKey(
        f"{ACTOR}.use_rollout_log_probs",
        _NOTHING,
        "To train on the engine's log-probs, set algorithm.rollout_correction.bypass_mode=true.",
    ),
    *(
        row
        for role, model in ((ACTOR, MODEL), ("critic", "critic.model"))
        for row in (
            IgnoredKey(
                f"{role}.optim.total_training_steps",
                "The trainer overwrites it with the run's number of steps.",
                "That number is trainer.total_training_steps.",
            ),
            IgnoredKey(
                f"{role}.checkpoint.async_save",
                "FSDP always saves at once. For the actor, verl then never marks a checkpoint as complete.",
            ),
            IgnoredKey(f"{model}.tiled_mlp.enabled", _NOT_FSDP, when=_fsdp),
            *(
                IgnoredKey(
                    f"{model}.lora.{name}", _NOT_FSDP, f"FSDP's key is {model}.{own}." if own else "", _fsdp
                )
                for name, own in _MEGATRON_LORA.items()
            ),
        )
    ),
    IgnoredKey(
        "reward.reward_manager.module.path",
        "verl loads this file only with reward.reward_manager.source=importlib.",
        "Or set that source, and give the class as reward.reward_manager.name.",
        _registered_manager,
    ),
    IgnoredKey(
        "algorithm.use_pf_ppo",
        "verl resamples only with algorithm.adv_estimator=gae.",
        when=lambda layout: layout.config["algorithm.adv_estimator"] != "gae",
    ),
    IgnoredKey(
        "algorithm.filter_groups.max_num_gen_batches",
        "verl generates until the batch is full, however many groups it drops.",
        when=lambda layout: layout.config["algorithm.filter_groups.max_num_gen_batches"] > 0,
    ),
    IgnoredKey(f"{ACTOR}.use_prefix_grouper", _ONLY_OLDER, _USE_OLDER, _default_trainer),
    IgnoredKey(f"{ROLLOUT}.checkpoint_manager_class", _ONLY_OLDER, _USE_OLDER, _default_trainer),
    IgnoredKey("trainer.balance_batch", _ONLY_OLDER, _USE_OLDER, _default_trainer),
    IgnoredKey("trainer.esi_redundant_time", _ONLY_OLDER, _USE_OLDER, _default_trainer),
    IgnoredKey("trainer.ray_wait_register_center_timeout", _ONLY_OLDER, _USE_OLDER, _default_trainer),
    IgnoredKey("algorithm.filter_groups.enable", _ONLY_DEFAULT, _USE_DEFAULT, _older_trainer),
    IgnoredKey("trainer.v1.trainer_mode", _ONLY_DEFAULT, _USE_DEFAULT, _older_trainer),
    IgnoredKey("trainer.v1.sampler.sync_refill_failed_groups", _ONLY_DEFAULT, _USE_DEFAULT, _older_trainer),
    IgnoredKey("trainer.v1.sampler.custom_sampler.path", _ONLY_DEFAULT, _USE_DEFAULT, _older_trainer),
)
