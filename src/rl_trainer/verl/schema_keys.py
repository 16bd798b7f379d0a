"""Which keys verl reads, where its YAML and dataclasses do not say or are wrong.

Keys are shell-style patterns over dotted names. In `SHAPES`, a row lists several, separated by spaces.
"""

from typing import Any

OPEN = {"type": "object"}
TEXT = {"type": "string"}
COUNT = {"type": "integer"}
FLAG = {"type": "boolean"}
TEXTS = {"type": ["string", "array"], "items": TEXT}

OTHER_ENGINES = ("megatron", "torchtitan", "veomni")


def closed(**properties: dict[str, Any]) -> dict[str, Any]:
    return {**OPEN, "additionalProperties": False, "properties": properties}


# Dataclass fields that verl overwrites or never looks at, so that setting one would do nothing.
UNREAD = (
    "*._target_",
    "*.engine",
    "*.model_config",
    "*.global_batch_info",
    "*.loss_settings",
    "*.model.local_*",
    "*.model.model_type",
    "*.model.architectures",
    "*.model.hf_config",
    "*.model.generation_config",
    "*.model.tokenizer",
    "*.model.processor",
    "*.fsdp*.use_fused_kernels",
    "*.fsdp*.use_remove_padding",
    "*.fsdp*.*max_token_len_per_gpu",
    "*.fsdp*.router_replay",
    "*.fsdp_config.use_dynamic_bsz",
    "*.fsdp_config.*micro_batch_size_per_gpu",
    "*.actor.ppo_infer_*",
    "critic.ppo_infer_micro_batch_size_per_gpu",
    "*.profiler.global_tool_config",
    "global_profiler.tool_config",
    "*.reward_model.rollout.profiler",
    "*.inference.profiler",
    # The reference model borrows the actor's dataclass, but it never trains.
    "*.ref.ppo_*",
    "*.ref.clip_*",
    "*.ref.kl_*",
    "*.ref.loss_*",
    "*.ref.tau_*",
    "*.ref.use_*",
    "*.ref.calculate_*",
    "*.ref.entropy_coeff",
    "*.ref.policy_loss",
    "*.ref.optim",
    "*.ref.grad_clip",
    "*.ref.checkpoint",
    "*.ref.qat",
    "*.ref.shuffle",
    "*.ref.data_loader_seed",
    "*.ref.freeze_vision_tower",
)

# Keys that verl's code looks up although nothing declares them.
UNDECLARED: dict[str, dict[str, Any]] = {
    # Read by `agents`. Its keys are the task's, and `recipe check` holds them to the task's own schema.
    "environment": OPEN,
    # Hydra's own, which it takes without a plus.
    "hydra": {
        **closed(
            run=closed(dir=TEXT),
            job=closed(name=TEXT, chdir=FLAG),
            output_subdir={"type": ["string", "null"]},
            verbose={**TEXTS, "type": ["boolean", "string", "array"]},
        ),
        "x-added": False,
    },
    "model_engine": {"enum": ["dp", *OTHER_ENGINES], "default": "dp", "x-added": False},
    "data.cache_dir": TEXT,
    "data.need_tools_kwargs": FLAG,
    "trainer.remove_previous_ckpt_in_save": FLAG,
    "trainer.wandb_proxy": TEXT,
    "reward.custom_reward_function.reward_kwargs": OPEN,
    "reward.reward_kwargs": OPEN,
    "reward.timeout": {"type": "number"},
    "*.lora.fully_sharded_loras": FLAG,
    "*.wrap_policy.disable": FLAG,
    "*.wrap_policy.transformer_layer_cls_to_wrap": TEXTS,
    "*.mixed_precision.param_dtype": {**TEXT, "default": "bf16"},
    "*.mixed_precision.reduce_dtype": {**TEXT, "default": "fp32"},
    "*.mixed_precision.buffer_dtype": {**TEXT, "default": "fp32"},
}

SHAPES: tuple[tuple[str, dict[str, Any]], ...] = (
    # Mappings that verl hands on whole, and one that it does not.
    (
        "ray_kwargs.ray_init ray_kwargs.ray_init.runtime_env *_nsight_options transfer_queue.backend "
        "transfer_queue.backend.*Stor* *.turbo_config *.turbo_config.distributed *.fsdp_plan",
        {"additionalProperties": None},
    ),
    ("*.mixed_precision", {"additionalProperties": False}),
    ("data", {"x-extended-by": "data.custom_cls.path"}),
    (
        "distillation.teacher_models",
        {
            "additionalProperties": {
                "$ref": "#/properties/distillation/properties/teacher_models/properties/teacher_model"
            }
        },
    ),
    # Keys with no dataclass, whose default is null or only one of the forms that they take.
    (
        "data.tokenizer data.*tool*_path *.custom_cls.* *.custom_sampler.* trainer.*_data_dir "
        "reward.custom_reward_function.path trainer.resume_from_path trainer.checkpoint_callback_class "
        "*.py_executable *.timeline_json_file *.lora.dtype *.lora.adapter_path *.capture-range-end "
        "*.actor.qat.quantization_config_path trainer.default_hdfs_dir",
        {"type": ["string", "null"]},
    ),
    (
        "data.seed data.gen_batch_size data.val_batch_size data.filter_overlong_prompts_workers "
        "data.image_patch_size trainer.total_training_steps trainer.max_*_ckpt_to_keep *.ray_init.num_cpus "
        "*.ref.log_prob_micro_batch_size_per_gpu *.sampler.max_off_policy_threshold",
        {"type": ["integer", "null"], "minimum": 0},
    ),
    ("*.actor.clip_ratio_low *.actor.clip_ratio_high", {"type": ["number", "null"]}),
    ("*.num_warmup_batches trainer.esi_redundant_time", {"type": "number"}),
    ("global_profiler.steps", {"type": ["array", "null"], "items": COUNT}),
    ("data.train_files data.val_files", {**TEXTS, "minItems": 1}),
    (
        "*.model.target_modules *.model.exclude_modules *.model.external_lib",
        {**TEXTS, "type": ["string", "array", "null"]},
    ),
    ("*.project_name *.experiment_name", {"type": ["string", "number", "null"]}),
    ("*_nsight_options.cuda-memory-usage", {"type": ["string", "boolean"]}),
    # Still in the YAML, but see RETIRED.
    (
        "*_micro_batch_size custom_reward_function.* sandbox_fusion.* reward_model.*",
        {"type": "null", "minimum": None},
    ),
    ("reward_model.model reward_model.rollout", OPEN),
)

# The first pattern that matches a refused key says what happened to it, and what to do.
RETIRED = {
    "*_micro_batch_size": [
        "verl no longer divides {key} among the GPUs; its workers need a size per GPU.",
        "Remove it, and set {key}_per_gpu to its value divided by the number of GPUs.",
    ],
    "custom_reward_function.*": [
        "verl's PPO trainer ignores the old {key}, and would train on its built-in reward instead.",
        "Set reward.{key}.",
    ],
    "sandbox_fusion.*": ["verl's PPO trainer ignores the old {key}.", "Set reward.{key}."],
    "reward_model.reward_manager": [
        "verl's PPO trainer ignores the old {key}.",
        "Set reward.reward_manager.name.",
    ],
    "reward_model.model.path": [
        "verl's PPO trainer ignores the old {key}.",
        "Set reward.reward_model.model_path.",
    ],
    "reward_model.*": [
        "verl's PPO trainer ignores the old {key}.",
        "Use the keys under reward, such as reward.reward_model.enable and reward.reward_kwargs.",
    ],
    "*.grad_offload": [
        "verl no longer has grad_offload: gradients now move with the parameters.",
        "Remove it, and use param_offload in the same section.",
    ],
    "critic.model.fsdp_config.*": [
        "verl has moved the critic's FSDP settings.",
        "Write critic.fsdp in place of critic.model.fsdp_config.",
    ],
    "*.multi_turn.interaction_config_path": [
        "verl no longer has interactions.",
        "Write an agent loop, and list it in actor_rollout_ref.rollout.agent.agent_loop_config_path.",
    ],
    "trainer.use_legacy_worker_impl": ["verl now has one kind of worker.", "Remove it."],
    "trainer.val_generations_to_log_to_wandb": [
        "verl has renamed {key}.",
        "Set trainer.log_val_generations.",
    ],
    **{
        f"*.{engine}.*": [
            f"Only model_engine={engine} has {{key}}.",
            "Remove it. FSDP's settings are under fsdp_config, and the critic's under critic.fsdp.",
        ]
        for engine in OTHER_ENGINES
    },
}
