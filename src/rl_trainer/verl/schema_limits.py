"""The values that each of verl's keys may take. verl itself checks few of them before it needs them.

A row lists shell-style patterns over dotted names, separated by spaces; later rows win.
A number that no row names must not be negative.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

import verl

from rl_trainer.verl.schema_keys import OTHER_ENGINES

Row = tuple[str, dict[str, Any]]

POSITIVE = {"minimum": None, "exclusiveMinimum": 0}
LOAD_FORMATS = (
    "auto hf bitsandbytes dummy fastsafetensors instanttensor mistral modelexpress npcache pt runai_streamer "
    "runai_streamer_sharded safetensors sharded_state tensorizer"
)

RANGES: tuple[Row, ...] = (
    (
        "data.*_batch_size *_mini_batch_size *_per_gpu *_parallel_size *.n *.rollout_n *prompt_length "
        "*response_length *.max_model_len *.max_num_seqs *.max_num_batched_tokens *_epochs *_chunk_size "
        "reward.num_workers *.agent.num_workers *.pad_to_length_bucket *.num_shards *.group_size *.topk "
        "*.update_weights_bucket_megabytes *.max_parallel_calls *.*code_replicas *.prefill_replicas "
        "*.lora_alpha *.loss_scale_factor *.horizon *.max_inflight_gen_batches *.parameter_sync_step "
        "*.max_off_policy_threshold *.switch_cost_window_size *.num_data_storage_units *.total_storage_size "
        "*.trace_alloc_max_entries *.stack_depth *.memory_snapshot_num_steps *.nccl_timeout "
        "trainer.nnodes trainer.n_gpus_per_node trainer.total_training_steps",
        {"minimum": 1},
    ),
    (
        "*.top_k *.lr_warmup_steps *.optim.total_training_steps trainer.*_freq *.max_num_gen_batches",
        {"minimum": -1},
    ),
    ("*.fsdp_size data.*_max_samples", {"minimum": -1, "not": {"const": 0}}),
    (
        "*.entropy_coeff *.log_prob_min_clamp *.clip_cov_?b *.weight_pow *.project_name *.experiment_name",
        {"minimum": None},
    ),
    (
        "*.lr *.lr_warmup_steps_ratio *.min_lr_ratio *.over_sample_rate *.dropout *.switch_threshold_step_* "
        "algorithm.gamma algorithm.lam",
        {"maximum": 1},
    ),
    (
        "*gpu_memory_utilization *.top_p *.clip_cov_ratio *.kl_cov_ratio *.switch_threshold_ratio",
        {**POSITIVE, "maximum": 1},
    ),
    (
        "*.clip_ratio *.clip_ratio_low *.clip_ratio_high *.cliprange_value *.clip_grad *.grad_clip *.tau_* "
        "*.repetition_penalty *.dro_beta *.target_kl *.rollout_is_threshold",
        POSITIVE,
    ),
    ("*.clip_ratio_c", {"minimum": None, "exclusiveMinimum": 1}),
    ("*.temperature", {"maximum": 2}),  # vLLM's bound
    ("*.port *_port", {"maximum": 65535}),
    ("*.betas", {"items": {"type": "number", "minimum": 0, "exclusiveMaximum": 1}}),
    # The last row of schema_keys.SHAPES allows these only null, which has no range.
    ("reward_model.*", dict.fromkeys(("minimum", "exclusiveMinimum", "maximum"))),
)


def choices() -> tuple[Row, ...]:
    algorithms = import_module("verl.trainer.ppo.core_algos")
    loggers = import_module("verl.utils.tracking").Tracking.supported_backend
    engines = {name for name, _ in import_module("verl.workers.rollout.base")._ROLLOUT_REGISTRY}
    distillation = import_module("verl.trainer.distillation.losses").DISTILLATION_LOSS_REGISTRY
    optimizers = [name for name in import_module("torch.optim").__all__ if name[0].isupper()]
    optimizers.remove("Optimizer")
    divergences = ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]
    logger = one_of(*loggers)

    return (
        ("algorithm.adv_estimator", registry(*algorithms.ADV_ESTIMATOR_REGISTRY)),
        ("*.policy_loss.loss_mode", registry(*algorithms.POLICY_LOSS_REGISTRY)),
        ("*.distillation_loss.loss_mode", registry(*distillation)),
        ("*.multi_turn.format", registry(*decorated("experimental/agent_loop", "ToolParser.register"))),
        ("*.trainer_mode", one_of(*decorated("trainer/ppo/v1", "register_trainer"))),
        (
            "*.checkpoint_engine.backend",
            registry(
                *decorated("checkpoint_engine", "CheckpointEngineRegistry.register"),
                extended_by="actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module",
            ),
        ),
        (
            "reward.reward_manager.name",
            registry(
                *decorated("experimental/reward_loop/reward_manager", "register"),
                extended_by="reward.reward_manager.module.path",
            ),
        ),
        ("actor_rollout_ref.rollout.name", one_of(*engines, "cpu")),  # cpu is this project's plugin
        ("reward.reward_model.rollout.name *.inference.name", one_of(*engines)),
        (
            "trainer.logger",
            {"type": ["string", "array"], "items": logger, "if": {"type": "string"}, "then": logger},
        ),
        ("*.save_contents *.load_contents", {"items": one_of("model", "optimizer", "extra", "hf_model")}),
        ("*.fsdp*.strategy", one_of("fsdp", "fsdp2", "fsdp_turbo")),
        ("*.actor.strategy *.ref.strategy", one_of("fsdp", "fsdp2", "fsdp_turbo", *OTHER_ENGINES)),
        ("critic.strategy", one_of("fsdp", "fsdp2", *OTHER_ENGINES)),
        *(
            (
                f"{section}.optim.optimizer",
                registry(*optimizers, extended_by=f"{section}.optim.optimizer_impl"),
            )
            for section in ("actor_rollout_ref.actor", "critic")
        ),
        (
            "actor_rollout_ref.rollout.agent.default_agent_loop",
            registry(
                *decorated("experimental/agent_loop", "register"),
                extended_by="actor_rollout_ref.rollout.agent.agent_loop_config_path",
            ),
        ),
        ("*.kl_loss_type *.kl_penalty", one_of(*divergences, *(f"{name}+" for name in divergences))),
        (
            "*.loss_agg_mode",
            one_of(
                "token-mean",
                "token-sum",
                "seq-mean-token-sum",
                "seq-mean-token-mean",
                "seq-mean-token-sum-norm",
            ),
        ),
        (
            "*.model_dtype *.fsdp*.dtype *.mixed_precision.*_dtype",
            one_of("bf16", "bfloat16", "fp16", "float16", "fp32", "float32"),
        ),
        # From here on, the names are vLLM's or are compared one by one in verl's code.
        (
            "actor_rollout_ref.rollout.dtype reward.reward_model.rollout.dtype *.inference.dtype",
            one_of("auto", "bfloat16", "float16", "half", "float32", "float"),
        ),
        ("*.logprobs_mode", one_of("raw_logits", "raw_logprobs", "processed_logits", "processed_logprobs")),
        ("*.scheduling_policy", one_of("fcfs", "priority")),
        (
            "actor_rollout_ref.*.load_format reward.*.load_format *.inference.load_format",
            one_of(*LOAD_FORMATS.split()),
        ),
        ("*.quantization", one_of("fp8", "torchao", "ascend")),
        ("*.rollout.mode *.inference.mode", one_of("async")),
        ("*.lr_scheduler_type *.warmup_style", one_of("constant", "cosine")),
        ("*.kl_ctrl.type", one_of("fixed", "adaptive")),
        ("*.reweight_method", one_of("pow", "max_min", "max_random")),
        ("*.rollout_is", one_of("token", "sequence")),
        ("*.rollout_correction.loss_type", one_of("ppo_clip", "reinforce")),
        ("*.policy_loss_mode", one_of("vanilla")),
        ("*.impl_backend", one_of("torch", "triton", "liger")),
        ("*.tool_response_truncate_side", one_of("left", "right", "middle")),
        ("*.tokenization_sanity_check_mode", one_of("strict", "ignore_strippable", "disable")),
        ("*.transfer_backend", one_of("nixl", "mooncake", "ascend", "mori", "fake")),
        ("*.mooncake_protocol", one_of("nvlink", "local", "rdma", "tcp")),
        ("*.max_off_policy_strategy", one_of("drop", "wait")),
        ("*profiler.tool", one_of("nsys", "npu", "torch", "torch_memory", "precision_debugger")),
        ("*.npu.level", one_of("level_none", "level0", "level1", "level2")),
        ("*.npu.contents", {"items": one_of("npu", "cpu", "memory", "shapes", "module", "stack")}),
        ("*.torch.contents", {"items": one_of("cuda", "cpu", "memory", "shapes", "stack")}),
        ("skip.*.action", one_of("cache", "repeat")),
        ("data.truncation", one_of("error", "left", "right", "middle")),
        ("reward.reward_manager.source", one_of("register", "importlib")),
        ("trainer.resume_mode", one_of("auto", "disable", "resume_path")),
        ("trainer.device", one_of("cuda", "npu", "cpu")),
    )


def one_of(*names: str) -> dict[str, Any]:
    return {"enum": sorted(set(names))}


def registry(*names: str, extended_by: str = "actor_rollout_ref.model.external_lib") -> dict[str, Any]:
    return {**one_of(*names), "x-extended-by": extended_by}


def decorated(folder: str, decorator: str) -> list[str]:
    """The names that a folder of verl registers.

    They are read from the source because these modules register only where their optional dependencies
    are installed, and one schema serves every image of a verl version.
    """
    call = re.compile(rf'^@{re.escape(decorator)}\("([^"]+)"\)', re.MULTILINE)
    sources = (Path(verl.__file__).parent / folder).glob("*.py")
    names = [name for source in sources for name in call.findall(source.read_text(encoding="utf-8"))]
    if not names:
        raise LookupError(f"verl/{folder} registers nothing with {decorator}")
    return names
