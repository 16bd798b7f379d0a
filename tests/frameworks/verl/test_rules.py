"""Each rule refuses its mistake, shows why, and gives a fix that works."""
# ruff: noqa: E501 (the table of mistakes reads best with one case a line)

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_recipes import images
from rl_recipes.base import schema
from rl_recipes.frameworks import verl
from rl_recipes.frameworks.verl import rules
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.inputs import models
from support import own_images
from support.verl_jobs import OVERLONG, PENALTY, STATIC, full, job, random_case

QWEN_7B = "model.path=Qwen/Qwen2.5-7B-Instruct critic.model.path=Qwen/Qwen2.5-7B-Instruct"
GRPO = "algorithm.adv_estimator=grpo rollout.n=4"
FP16 = " ".join(
    [
        "rollout.dtype=float16",
        *(
            f"{role}.mixed_precision.param_dtype=fp16"
            for role in ("actor.fsdp_config", "ref.fsdp_config", "critic.fsdp")
        ),
        *(f"{model}.override_config.attn_implementation=sdpa" for model in ("model", "critic.model")),
    ]
)
TEACHER = "distillation.teacher_models.teacher_model"
DISTIL = f"distillation.enabled=true distillation.nnodes=1 {TEACHER}.model_path=big"
NAMED = "distillation.teacher_models.math"
NAMED_TEACHER = (
    f"{DISTIL} {NAMED}.model_path=big {NAMED}.key=math {NAMED}.num_replicas=4 {NAMED}.inference.name=vllm"
)
SEPARATE = "trainer.v1.trainer_mode=separate_async rollout.nnodes=1 rollout.checkpoint_engine.backend=nccl"
JUDGE = "reward.reward_model"
JUDGED = f"{JUDGE}.enable=true {JUDGE}.model_path=judge {JUDGE}.rollout.name=vllm {JUDGE}.rollout.tensor_model_parallel_size=1"
FILTER = f"{GRPO} algorithm.filter_groups.enable=true algorithm.filter_groups.metric=reward"
GDPO = (
    "trainer.use_v1=false algorithm.adv_estimator=gdpo rollout.n=4 algorithm.gdpo_reward_keys=[strict,format]"
)
SUM_NORM = "loss_agg_mode=seq-mean-token-sum-norm"
BYPASS = "algorithm.rollout_correction.bypass_mode=true"
UNEVEN = f"{GRPO} data.train_batch_size=12 actor.ppo_mini_batch_size=12 rollout.n=5"

# (hardware, valid changes, the mistake, the key blamed, words in the message). `!` marks a recipe.
MISTAKES = [
    # Devices
    ("h100x1", "", "rollout.name=cpu", "rollout.name", "only on a CPU"),
    ("cpu!", "rollout.name=cpu", "rollout.name=vllm", "rollout.name", "only on GPUs"),
    ("h100x1", "", "trainer.device=cpu", "trainer.device", "h100x1"),
    ("t4x1", FP16, "rollout.dtype=bfloat16", "rollout.dtype", "capability 8.0, and t4 has 7.5"),
    ("v100x1", FP16, "critic.fsdp.mixed_precision.param_dtype=bf16", "param_dtype", "critic"),
    ("t4x1", FP16, "ref.fsdp_config.mixed_precision.param_dtype=bfloat16", "param_dtype", "reference"),
    ("t4x1", FP16, "model.override_config.attn_implementation=flash_attention_2", "attn_implementation", "8.0"),
    ("l4x1", "", "critic.model.override_config.attn_implementation=flash_attention_3", "attn_implementation", "9.0"),
    ("h100x1", "model.path=google/gemma-3-1b-it", "rollout.dtype=half", "rollout.dtype", "float16"),
    ("h100x1!", "", "model.override_config.attn_implementation=flash_attention_2", "attn_implementation", "flash-attn"),
    ("h100x1!", "", "rollout.name=sglang", "rollout.name", "verl-cuda@v1 does not have"),
    ("h100x1!", "", "trainer.logger=[console,mlflow]", "trainer.logger", "package mlflow"),
    ("h100x1!", "", "rollout.engine_kwargs.vllm.attention_backend=FLASHINFER", "attention_backend", "CUDA toolkit"),
    ("h100x1!", "", "rollout.checkpoint_engine.backend=nccl", "checkpoint_engine.backend", "needs cupy"),
    ("h100x1!", "", "model.use_liger=true", "use_liger", "liger-kernel"),
    ("h100x1!", "", "model_engine=megatron", "model_engine", "megatron-core"),
    ("h100x1!", "", "actor.strategy=megatron", "actor.strategy", "megatron-core"),
    ("h100x1", "", "actor.strategy=megatron", "actor.strategy", "model_engine=megatron"),
    ("h100x1", "", "critic.model.override_config.attn_implementation=spda", "attn_implementation", "called spda"),
    ("cpu!", "rollout.name=cpu", "trainer.use_v1=false", "use_v1", "older trainer"),
    ("cpu!", "rollout.name=cpu model.use_fused_kernels=true", "model.fused_kernel_options.impl_backend=triton", "impl_backend", "needs a GPU"),
    ("cpu!", "rollout.name=cpu", "actor.strategy=fsdp", "actor.strategy", "only under fsdp2"),
    # Parallel sizes
    ("h100x1", "", "rollout.tensor_model_parallel_size=2", "tensor_model_parallel_size", "has only 1"),
    ("h100x3", "data.train_batch_size=96 actor.ppo_mini_batch_size=48", "rollout.tensor_model_parallel_size=2", "tensor_model_parallel_size", "3 GPUs are not divisible by 2"),
    ("h100x2", "", "rollout.data_parallel_size=4", "data_parallel_size", "needs 4 GPUs"),
    ("h100x8", QWEN_7B, "rollout.tensor_model_parallel_size=8", "tensor_model_parallel_size", "28 is not divisible by 8"),
    ("h100x7", "data.train_batch_size=70 actor.ppo_mini_batch_size=35", "rollout.tensor_model_parallel_size=7", "tensor_model_parallel_size", "2 KV heads"),
    ("h100x2", "", "rollout.pipeline_model_parallel_size=2", "pipeline_model_parallel_size", "none of its"),
    ("h100x2", "rollout.tensor_model_parallel_size=2", "rollout.expert_parallel_size=2", "expert_parallel_size", "has none"),
    ("h100x1", "", "rollout.moe_tensor_parallel_size=2", "moe_tensor_parallel_size", "trtllm"),
    ("h100x1", f"{JUDGE}.model_path=judge {JUDGE}.rollout.name=vllm", "reward.reward_model.enable=true", "reward_model.rollout.tensor_model_parallel_size", "has only 1"),
    ("h100x8", "", "actor.fsdp_config.fsdp_size=3", "actor.fsdp_config.fsdp_size", "8 is not divisible by 3"),
    ("h100x8", "", "critic.fsdp.fsdp_size=6", "critic.fsdp.fsdp_size", "8 is not divisible by 6"),
    ("h100x1", "", "actor.ulysses_sequence_parallel_size=2", "actor.ulysses_sequence_parallel_size", "not divisible by 2"),
    ("h100x1", "", "ref.fsdp_config.ulysses_sequence_parallel_size=2", "ref.fsdp_config.ulysses_sequence_parallel_size", "reference"),
    ("h100x1!", "", "critic.ulysses_sequence_parallel_size=2", "critic.ulysses_sequence_parallel_size", "critic"),
    ("h100x4", "", "critic.fsdp.ulysses_sequence_parallel_size=4", "ulysses_sequence_parallel_size", "14 is not divisible by 4"),
    ("h100x2", "actor.ulysses_sequence_parallel_size=2", "model.use_remove_padding=false", "model.use_remove_padding", "packed"),
    # Batches
    ("h100x1", STATIC, "rollout.log_prob_use_dynamic_bsz=true", "log_prob_use_dynamic_bsz", "must equal"),
    ("h100x1", STATIC, "actor.ppo_micro_batch_size_per_gpu=null", "actor.ppo_micro_batch_size_per_gpu", "not set"),
    ("h100x1", "", "critic.use_dynamic_bsz=false", "critic.ppo_micro_batch_size_per_gpu", "not set"),
    ("h100x1!", "", "critic.use_dynamic_bsz=false", "critic.ppo_micro_batch_size_per_gpu", "not set"),
    ("h100x1", "", "ref.log_prob_use_dynamic_bsz=false", "ref.log_prob_micro_batch_size_per_gpu", "not set"),
    ("h100x1", f"{STATIC} model.lora_rank=8", "ref.log_prob_micro_batch_size_per_gpu=null", "ref.log_prob_micro_batch_size_per_gpu", "not set"),
    ("h100x6", f"{STATIC} data.train_batch_size=96 actor.ppo_mini_batch_size=48", "data.train_batch_size=512", "train_batch_size", "512 is not divisible by 6 GPUs"),
    ("h100x1", "", "actor.ppo_mini_batch_size=512", "actor.ppo_mini_batch_size", "larger than"),
    ("h100x1", "", "critic.ppo_mini_batch_size=512", "critic.ppo_mini_batch_size", "larger than"),
    ("h100x1", "trainer.use_v1=false", "actor.ppo_mini_batch_size=48", "actor.ppo_mini_batch_size", "not divisible"),
    ("h100x8", GRPO, "actor.ppo_mini_batch_size=1", "actor.ppo_mini_batch_size", "1 × rollout.n 4 = 4 samples"),
    ("h100x8", "", "critic.ppo_mini_batch_size=4", "critic.ppo_mini_batch_size", "4 is not divisible by 8 GPUs"),
    ("h100x1", STATIC, "actor.ppo_micro_batch_size_per_gpu=7", "actor.ppo_micro_batch_size_per_gpu", "64 is not divisible"),
    ("h100x8", STATIC, "critic.ppo_micro_batch_size_per_gpu=16", "critic.ppo_micro_batch_size_per_gpu", "8 each"),
    ("h100x1!", STATIC, "critic.forward_micro_batch_size_per_gpu=7", "critic.forward_micro_batch_size_per_gpu", "values"),
    ("h100x2", STATIC, "ref.log_prob_micro_batch_size_per_gpu=3", "ref.log_prob_micro_batch_size_per_gpu", "128 each"),
    ("h100x2", STATIC, "rollout.log_prob_micro_batch_size_per_gpu=256", "rollout.log_prob_micro_batch_size_per_gpu", "128 each"),
    ("h100x1", "", "data.gen_batch_size=100", "gen_batch_size", "not divisible"),
    ("h100x1", "", "++critic.fsdp.use_dynamic_bsz=false ++critic.fsdp.infer_micro_batch_size_per_gpu=1", "critic.fsdp.micro_batch_size_per_gpu", "not set"),
    ("h100x2", UNEVEN, "trainer.use_v1=false", "num_workers", "60 is not divisible by num_workers (8)"),
    ("h100x1", "trainer.use_v1=false", "data.gen_batch_size=100", "num_workers", "gen_batch_size 100"),
    ("h100x1", "trainer.use_v1=false data.train_batch_size=4 actor.ppo_mini_batch_size=4 rollout.n=2", "algorithm.adv_estimator=remax", "num_workers", "12 is not"),
    # Lengths
    ("h100x1", "", "actor.ppo_max_token_len_per_gpu=1535", "actor.ppo_max_token_len_per_gpu", "1024 + max_response_length 512 = 1536"),
    ("h100x2", "actor.ulysses_sequence_parallel_size=2", "actor.ppo_max_token_len_per_gpu=767", "ppo_max_token_len_per_gpu", "= 1534"),
    ("h100x1", "", "ref.log_prob_max_token_len_per_gpu=1024", "ref.log_prob_max_token_len_per_gpu", "reference"),
    ("h100x1", "", "rollout.log_prob_max_token_len_per_gpu=1024", "rollout.log_prob_max_token_len_per_gpu", "log-probs"),
    ("h100x1!", "", "critic.ppo_max_token_len_per_gpu=1024", "critic.ppo_max_token_len_per_gpu", "critic"),
    ("h100x1", "", "critic.ppo_infer_max_token_len_per_gpu=1024", "ppo_infer_max_token_len_per_gpu", "critic"),
    ("h100x1", "", "rollout.max_model_len=1535", "max_model_len", "= 1536 tokens"),
    ("h100x1", "", "rollout.max_model_len=32769", "max_model_len", "32768 positions"),
    ("h100x1", f"{STATIC} {GRPO}", "data.max_response_length=32000", "max_response_length", "32768 positions"),
    ("h100x1", "", "rollout.max_num_batched_tokens=128", "max_num_batched_tokens", "max_num_seqs (256)"),
    ("h100x1", DISTIL, f"{TEACHER}.inference.max_model_len=1536", "inference.max_model_len", "1 more"),
    # Algorithms
    ("h100x1", GRPO, "rollout.n=1", "rollout.n", "no baseline"),
    ("h100x1", "", "algorithm.adv_estimator=rloo", "rollout.n", "no baseline"),
    ("h100x1", "", "algorithm.adv_estimator=reinforce_plus_plus_baseline", "rollout.n", "no baseline"),
    ("h100x1", "", "rollout.temperature=0", "temperature", "greedy"),
    ("h100x1", "", "rollout.top_k=1", "top_k", "greedy"),
    ("h100x1", "", "algorithm.adv_estimator=remax", "adv_estimator", "first step"),
    ("h100x1", "", "critic.enable=false", "critic.enable", "gae"),
    ("h100x1", "", "actor.policy_loss.loss_mode=dro", "dro_beta", "no default"),
    ("h100x1", "", "algorithm.filter_groups.enable=true", "rollout.n", "alike"),
    ("h100x1", DISTIL, "distillation.distillation_loss.loss_mode=k1", "use_policy_gradient", "teacher"),
    ("h100x1", "model.lora_rank=8 model.use_fused_kernels=true", "model.target_modules=[q_proj,lm_head]", "target_modules", "chunked"),
    ("h100x1", f"{QWEN_7B} actor.strategy=fsdp2 model.lora_rank=8", "model.target_modules=.*embed_tokens", "target_modules", "untied"),
    ("h100x1", "", "model.lora_rank=1024", "lora_rank", "512"),
    ("h100x1", "", "model.lora.rank=8", "lora.rank", "Megatron"),
    ("h100x1", "", "trainer.resume_mode=resume_path", "resume_from_path", "global_step_N"),
    ("h100x1", "", "algorithm.use_pf_ppo=true", "use_pf_ppo", "another's advantages"),
    ("h100x1!", "", f"actor.{SUM_NORM}", "actor.loss_scale_factor", "neighbours"),
    ("h100x1!", "", f"critic.{SUM_NORM}", "loss_scale_factor", "neighbours"),
    ("h100x1", "algorithm.rollout_correction.rollout_is=token", "rollout.calculate_log_probs=false", "calculate_log_probs", "compares"),
    # Keys that verl ignores
    ("h100x1!", "actor.optim.clip_grad=0.3", "actor.grad_clip=0.5", "actor.grad_clip", "which is 0.3"),
    ("h100x1!", "actor.grad_clip=0.5", "actor.optim.grad_clip=0.3", "actor.grad_clip", "which is 0.3"),
    ("h100x1!", "critic.ppo_max_token_len_per_gpu=4096", "critic.forward_max_token_len_per_gpu=8192", "critic.ppo_max_token_len_per_gpu", "which is 8192"),
    ("h100x1!", STATIC, "critic.fsdp.use_dynamic_bsz=true", "critic.ppo_micro_batch_size_per_gpu", "packs"),
    ("h100x1!", STATIC, "critic.fsdp.micro_batch_size_per_gpu=2", "critic.ppo_micro_batch_size_per_gpu", "2 samples"),
    ("h100x1!", "", "rollout.repetition_penalty=1.1", "repetition_penalty", "1.0 in every request"),
    ("h100x1!", "", "actor.freeze_vision_tower=true", "freeze_vision_tower", "would be trained"),
    ("h100x1!", "", "actor.checkpoint.async_save=true", "async_save", "never marks"),
    ("h100x1!", "", "actor.use_prefix_grouper=true", "use_prefix_grouper", "older trainer"),
    ("h100x1!", "", "model.lora.dropout=0.1", "lora.dropout", "FSDP"),
    ("h100x1!", "", "data.truncation=right", "truncation", "from the left"),
    ("h100x1!", GRPO, "algorithm.use_pf_ppo=true", "use_pf_ppo", "only with"),
    ("h100x1!", FILTER, "trainer.use_v1=false", "filter_groups.enable", "older trainer"),
    ("h100x1!", FILTER, "algorithm.filter_groups.max_num_gen_batches=10", "max_num_gen_batches", "until"),
    ("h100x1!", FILTER, "data.gen_batch_size=768", "gen_batch_size", "one at a time"),
    ("h100x1!", "", "rollout.val_kwargs.do_sample=true", "do_sample", "greedy"),
    ("h100x1!", "rollout.val_kwargs.temperature=0.6", "rollout.val_kwargs.do_sample=false", "do_sample", "samples"),
    ("h100x1!", BYPASS, "algorithm.rollout_correction.loss_type=reinforce", "loss_type", "actor's loss"),
    ("h100x1!", f"{BYPASS} algorithm.rollout_correction.rollout_rs_threshold=2.0", "algorithm.rollout_correction.rollout_rs=seq_mean_k3", "rollout_rs", "actor's loss"),
    # Rewards
    ("h100x1!", GRPO, "algorithm.filter_groups.enable=true", "filter_groups.metric", "no metric is named"),
    ("h100x1", FILTER, "algorithm.filter_groups.metric=null", "filter_groups.metric", "needs a metric"),
    ("h100x1!", FILTER, "algorithm.filter_groups.metric=acc", "filter_groups.metric", "does not return"),
    ("h100x1", FILTER, "algorithm.filter_groups.metric=seq_reward", "filter_groups.metric", "does not return"),
    ("h100x1", FILTER, JUDGED, "filter_groups.enable", "only afterwards"),
    ("h100x1!", GDPO, "algorithm.gdpo_reward_keys=[strict,length]", "gdpo_reward_keys", "not return length"),
    ("h100x1!", GDPO, "algorithm.gdpo_reward_weights=[1.0]", "gdpo_reward_weights", "1 weight for 2"),
    ("h100x1", "", "reward.reward_manager.source=importlib", "module.path", "not named"),
    ("h100x1", "reward.reward_manager.module.path=mine.py", "reward.reward_manager.source=importlib", "reward_manager.name", "called naive"),
    ("h100x1", JUDGED, f"{JUDGE}.model_path=null", "model_path", "not named"),
    ("h100x1", JUDGED, f"{JUDGE}.enable_resource_pool=true {JUDGE}.nnodes=1", "enable_resource_pool", "reward_extra_info"),
    ("h100x1!", "", JUDGED, "reward_model.enable", "no data_source"),
    # DAPO's length penalty
    ("h100x1", "", PENALTY.replace("_cfg", ""), "overlong_buffer.enable", "reads overlong_buffer_cfg"),
    ("h100x1", PENALTY, f"{OVERLONG}.penalty=1.0", "overlong_buffer_cfg.penalty", "read only"),
    ("h100x1", "", "reward.reward_kwargs.weight=2", "reward_kwargs.weight", "read only"),
    ("h100x1", "", PENALTY.replace("reward.reward_kwargs", "reward.custom_reward_function.reward_kwargs"), "enable", "never sees"),
    ("h100x1", PENALTY, "reward.reward_manager.name=naive", "reward_manager.name", "Only the dapo"),
    ("h100x1", PENALTY, JUDGED, "overlong_buffer_cfg.enable", "never runs"),
    ("h100x1", PENALTY, "reward.reward_kwargs.max_resp_len=null", "max_resp_len", "has no max_resp_len"),
    ("h100x1", "reward.reward_manager.name=dapo", f"{OVERLONG}.enable=true", "len", "len, penalty_factor, log or max_resp_len"),
    ("h100x1", "reward.reward_manager.name=dapo", f"{OVERLONG}.len=64", "enable", "has no enable"),
    ("h100x1", PENALTY, f"{OVERLONG}.len=long", "len", "must be a number"),
    ("h100x1", PENALTY, f"{OVERLONG}.penalty_factor=-1", "penalty_factor", "at least 0"),
    ("h100x1", PENALTY, f"{OVERLONG}.len=0", "len", "above 0"),
    ("h100x1", PENALTY, f"{OVERLONG}.len=513", "len", "at most max_resp_len"),
    ("h100x1", PENALTY, "reward.reward_kwargs.max_resp_len=640", "max_resp_len", "never apply"),
    # Pools
    ("h100x1", f"{JUDGE}.model_path=judge {JUDGE}.rollout.tensor_model_parallel_size=1", "reward.reward_model.enable=true", "rollout.name", "no default"),
    ("h100x1", DISTIL, "distillation.nnodes=0", "distillation.nnodes", "separate pool"),
    ("h100x1", DISTIL, f"{TEACHER}.inference.tensor_model_parallel_size=3", "inference.tensor_model_parallel_size", "8 GPUs"),
    ("h100x1", DISTIL, f"{TEACHER}.model_path=null", "model_path", "has no"),
    ("h100x1", NAMED_TEACHER, f"{NAMED}.num_replicas=3", "n_gpus_per_node", "3 × 2 = 6 GPUs"),
    ("h100x1!", "", DISTIL, "distillation.enabled", "takes all of h100x1"),
    ("h100x1", SEPARATE, "data.train_batch_size=128", "train_batch_size", "4 × ppo_mini_batch_size 64 = 256"),
]  # fmt: skip

WARNINGS = [
    ("actor.ppo_mini_batch_size=48", "32 empty prompts"),
    ("rollout.prompt_length=512", "only the last 512"),
    ("critic.optim.lr=0", "never changes"),
    ("actor.clip_ratio=0.1", "clip_ratio_low, which is 0.2"),
    ("actor.clip_ratio=0.1 actor.clip_ratio_low=0.1", "clip_ratio_high, which is 0.2"),
    ("actor.use_prefix_grouper=true", "no effect"),
    (f"actor.{SUM_NORM}", "neighbours"),
    (f"{GRPO} algorithm.filter_groups.enable=true", "no metric is named"),
    ("actor.grad_clip=0.5", "optim.clip_grad"),
    ("actor.fsdp_config.dtype=float16", "param_dtype"),
    ("critic.ppo_max_token_len_per_gpu=8192", "ppo_infer_max_token_len_per_gpu"),
    (STATIC, "32768 tokens"),
]
LOSSES = [
    ("trainer.save_freq=-1", "Only the last step"),
    ("critic.checkpoint.save_contents=[hf_model,extra]", "lack model and optimizer"),
    ("trainer.max_actor_ckpt_to_keep=1", "lose both"),
    ("trainer.resume_mode=resume_path trainer.resume_from_path=/old/global_step_5", "Every retry"),
]


def problems(changes, hardware="h100x1", severity="error", **options):
    found = verl.check(job(changes, hardware.rstrip("!"), recipe=hardware.endswith("!"), **options))
    return [problem for problem in found if problem.severity == severity]


def overrides_in(fix):
    offered = re.match(r"Set (\S+=\S+(?: and \S+=\S+)*)\.(?: |$)", fix)
    return offered[1].replace(" and ", " ") if offered else None


@pytest.mark.parametrize(
    ("hardware", "valid", "mistake", "key", "words"), MISTAKES, ids=[row[2].split()[-1] for row in MISTAKES]
)
def test_mistake_is_refused_once_and_its_fix_works(hardware, valid, mistake, key, words):
    assert problems(valid, hardware) == []
    (problem,) = problems(f"{valid} {mistake}", hardware)
    assert problem.key.endswith(key)
    assert words in problem.message
    if fix := overrides_in(problem.fix):
        assert problems(f"{valid} {mistake} {fix}", hardware) == []


@pytest.mark.parametrize(("change", "words"), WARNINGS)
def test_warning_and_its_fix(change, words):
    (problem,) = problems(change, severity="warning")
    assert words in problem.message
    fix = " ".join(f"++{full(each)}" for each in overrides_in(problem.fix).split())
    assert verl.check(job(f"{change} {fix}")) == []


@pytest.mark.parametrize(("change", "words"), LOSSES)
def test_a_recipe_that_could_lose_its_training_gets_a_warning(change, words):
    (problem,) = problems(change, "h100x1!", "warning")
    assert words in problem.message
    assert verl.check(job(f"{change} {overrides_in(problem.fix)}", recipe=True)) == []
    assert verl.check(job(change)) == []


@pytest.mark.parametrize(
    "text", ["critic.ppo_infer_max_token_len_per_gpu=32768", "+data.train_batch_size=256"]
)
def test_a_bare_command_line_needs_the_prefix_that_hydra_wants(text):
    (problem,) = problems(text, severity="warning")
    assert problem.fix == f"Write ++{text.lstrip('+')}."
    assert verl.check(job(f"++{text.lstrip('+')}")) == verl.check(job(text, recipe=True)) == []


@pytest.mark.parametrize(
    ("hardware", "changes"),
    [
        ("h100x1", f"{DISTIL} algorithm.adv_estimator=grpo rollout.n=1"),
        ("h100x1", "actor.ppo_max_token_len_per_gpu=1536 rollout.max_model_len=1536"),
        ("h100x2", "actor.ulysses_sequence_parallel_size=2 actor.ppo_max_token_len_per_gpu=768"),
        ("h100x1", f"{GRPO} critic.ppo_mini_batch_size=999 critic.ppo_max_token_len_per_gpu=1"),
        ("h100x1", "algorithm.use_kl_in_reward=false ref.log_prob_max_token_len_per_gpu=1"),
        ("h100x1", "rollout.enable_chunked_prefill=false rollout.max_num_batched_tokens=128"),
        ("h100x1", "rollout.max_model_len=65536 model.override_config.max_position_embeddings=65536"),
        ("h100x1", "rollout.name=sglang model.use_liger=true trainer.logger=[mlflow]"),
        ("h100x1", "model_engine=megatron actor.megatron.tensor_model_parallel_size=1"),
        ("h100x4", "model.path=Qwen/Qwen2.5-1.5B-Instruct rollout.tensor_model_parallel_size=4"),
        ("t4x1!", FP16),
        ("h100x2", UNEVEN),
        ("h100x1!", f"trainer.use_v1=false actor.{SUM_NORM}"),
        ("h100x1!", f"{FILTER} algorithm.filter_groups.metric=strict"),
        ("h100x1", f"{FILTER} algorithm.filter_groups.metric=acc"),
        ("h100x1", f"{FILTER} {PENALTY} {OVERLONG}.log=true algorithm.filter_groups.metric=overlong"),
        ("h100x1", f"reward.reward_manager.name=dapo {OVERLONG}.enable=false {OVERLONG}.len=512"),
        (
            "h100x1",
            "reward.reward_manager={source:importlib,name:Mine,module:{path:mine.py}} reward.reward_kwargs.any=1",
        ),
        ("h100x1!", "actor.clip_ratio=0.1 actor.clip_ratio_low=0.2 actor.clip_ratio_high=0.28"),
        ("h100x1!", "data.truncation=left actor.grad_clip=${actor_rollout_ref.actor.optim.clip_grad}"),
    ],
)
def test_near_miss_is_accepted(hardware, changes):
    assert problems(changes, hardware) == []


def test_a_bare_command_line_must_name_its_engine(cli):
    result = cli("check", "--framework", "verl", "--hardware", "h200x8", "algorithm.adv_estimator=grpo")
    assert (result.status, "The inference engine is not named" in result.out) == (2, True)


def test_a_replica_may_cover_whole_nodes_but_not_part_of_one():
    llama = models.KNOWN_SHAPES["meta-llama/Llama-3.1-8B-Instruct"]
    assert problems("rollout.tensor_model_parallel_size=16", "h100x8", nodes=2, shape=llama) == []
    sizes = "data.train_batch_size=96 actor.ppo_mini_batch_size=48 rollout.tensor_model_parallel_size=4"
    (problem,) = problems(sizes, "h100x6", nodes=2, shape=llama)
    assert "second node" in problem.message


def test_cuda_13_has_no_kernels_for_a_v100():
    (problem,) = problems(FP16, "v100x1!")
    assert "CUDA 13" in problem.message


def problems_in(image_name, changes, hardware):
    made = replace(job(changes, hardware, recipe=True), image=images.load(image_name))
    return [problem for problem in verl.check(made) if problem.severity == "error"]


def test_a_b200_needs_an_image_in_which_flashinfer_compiles(repository):
    (problem,) = problems_in("verl-cuda@v1", "", "b200x1")
    assert (problem.key, "verl-cuda@v2" in problem.fix) == ("hardware", True)
    own_images.write(
        repository, "own-toolkit", extends="verl-cuda@v1", environment={"CUDA_HOME": "/usr/local/cuda"}
    )
    own_images.write(repository, "theirs", extends="verl-cuda@v1", prebuilt=f"theirs@sha256:{'0' * 64}")
    for name in ["verl-cuda@v2", "verl-harbor-cuda@v2", "own-toolkit", "theirs"]:
        assert problems_in(name, "", "b200x1") == []


def test_the_backend_that_a_fix_recommends_is_in_the_image_or_the_fix_says_so():
    def of_backend(image_name, backend):
        found = problems_in(image_name, f"{SEPARATE} rollout.checkpoint_engine.backend={backend}", "h100x8")
        return [problem for problem in found if problem.key.endswith("checkpoint_engine.backend")]

    assert "cupy" in of_backend("verl-cuda@v1", "naive")[0].fix
    assert "cupy" not in of_backend("verl-cuda@v2", "naive")[0].fix
    assert of_backend("verl-cuda@v2", "nccl") == []
    assert "needs nixl" in of_backend("verl-cuda@v2", "nixl")[0].message


def test_a_default_at_fault_is_shown_as_one():
    (problem,) = problems(f"{GRPO} data.max_response_length=20000")
    assert problem.heading == "verl's default  actor_rollout_ref.actor.ppo_max_token_len_per_gpu = 16384"


def test_unknown_shape_gives_one_warning_that_names_the_skipped_rules():
    made = job("rollout.tensor_model_parallel_size=4 actor.ulysses_sequence_parallel_size=4", "h100x4")
    (problem,) = verl.check(replace(made, model=replace(made.model, shape=None)))
    assert problem.severity == "warning"
    for rule in ("tensor parallel splits heads", "sequence parallel splits heads", "model positions"):
        assert rule in problem.message


def test_an_invalid_value_silences_only_the_rules_that_read_it():
    found = problems(
        "data.max_prompt_length=abc rollout.max_model_len=1 rollout.tensor_model_parallel_size=2"
    )
    assert [each.key for each in found] == [
        "data.max_prompt_length",
        full("rollout.tensor_model_parallel_size"),
    ]


def test_a_fix_does_not_depend_on_settings_that_are_invalid():
    found = problems("algorithm.adv_estimator=gea actor.ppo_mini_batch_size=4", "h100x8")
    assert [each.key for each in found] == ["algorithm.adv_estimator", full("actor.ppo_mini_batch_size")]


def test_only_the_released_recipe_may_leave_its_loss_unscaled(cli, repository):
    released = ["verl-toolcall-grpo@v1", "--target", "h100x4"]
    assert cli("check", *released, full("actor.optim.lr=2e-5")).status == 0
    for command in (["check", *released, full(f"actor.{SUM_NORM}")], ["new", "mine", "--from", *released]):
        result = cli(*command)
        assert (result.status, "loss_scale_factor" in result.text) == (2, True)


def test_every_rule_is_shown_to_fire(repository):
    (repository / "unscored.py").write_text("def compute_score(**_):\n    return {'right': 1}\n")
    cases = [(f"{valid} {mistake}", hardware) for hardware, valid, mistake, *_ in MISTAKES]
    cases += [(change, "h100x1") for change, _ in WARNINGS]
    cases += [(change, "h100x1!") for change, _ in LOSSES]
    cases += [(FP16, "v100x1!"), ("rollout.expert_parallel_size=2", "h100x1")]
    cases += [("reward.custom_reward_function.path=unscored.py", "h100x1")]
    jobs = [job(changes, where.rstrip("!"), recipe=where.endswith("!")) for changes, where in cases]
    jobs.append(replace(jobs[0], settings=jobs[0].settings.without("critic.model.path")))
    layouts = [Layout(each, verl.effective(each)) for each in jobs]
    silent = [
        row[0].__name__ for row in rules.RULES if not any(rules.check(layout, [row]) for layout in layouts)
    ]
    assert silent == []


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_following_the_fixes_ends_in_a_job_that_splits_evenly(seed):
    changes, hardware = random_case(seed)
    for _ in range(12):
        if not (found := problems(changes, hardware)):
            break
        changes += f" {overrides_in(found[0].fix)}"
    assert found == []

    config, gpus = verl.effective(job(changes, hardware)), int(hardware[-1])
    ranks = gpus / config[full("actor.ulysses_sequence_parallel_size")]
    share = config[full("actor.ppo_mini_batch_size")] * config[full("rollout.n")] / ranks
    micro = 1 if config[full("actor.use_dynamic_bsz")] else config[full("actor.ppo_micro_batch_size_per_gpu")]
    assert ranks.is_integer() and (share / micro).is_integer()


@settings(max_examples=100)
@given(
    st.sampled_from(["", STATIC, NAMED_TEACHER, SEPARATE]),
    st.lists(
        st.tuples(
            st.sampled_from([key for key in schema.defaults(job().image.schema) if "profiler" not in key]),
            st.sampled_from(
                ["0", "-1", "3", "1e9", "99999999999", "abc", "null", "true", "[]", "[[1]]", "{}", "{a:1}"]
            ),
        ),
        max_size=8,
    ),
)
def test_no_value_crashes_a_rule(base, pairs):
    changes = " ".join(f"{key}={value}" for key, value in pairs if key != verl.MODEL_KEY)
    assert all(problem.message and problem.fix for problem in verl.check(job(f"{base} {changes}", "h100x2")))
