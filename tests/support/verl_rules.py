"""Settings and helpers that the tests of verl's rules share."""

import re

from rl_recipes.frameworks import verl
from support.verl_jobs import job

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
JUDGED = f"""
    {JUDGE}.enable=true {JUDGE}.model_path=judge {JUDGE}.rollout.name=vllm
    {JUDGE}.rollout.tensor_model_parallel_size=1
"""
FILTER = f"{GRPO} algorithm.filter_groups.enable=true algorithm.filter_groups.metric=reward"
GDPO = (
    "trainer.use_v1=false algorithm.adv_estimator=gdpo rollout.n=4 algorithm.gdpo_reward_keys=[strict,format]"
)
SUM_NORM = "loss_agg_mode=seq-mean-token-sum-norm"
BYPASS = "algorithm.rollout_correction.bypass_mode=true"
UNEVEN = f"{GRPO} data.train_batch_size=12 actor.ppo_mini_batch_size=12 rollout.n=5"

RATE_LIMITED = "reward.reward_manager.name=rate_limited"


def problems(changes, hardware="h100x1", severity="error", **options):
    """List a job's problems of one severity. A `!` after the hardware makes the job a recipe."""
    found = verl.check(job(changes, hardware.rstrip("!"), recipe=hardware.endswith("!"), **options))
    return [problem for problem in found if problem.severity == severity]


def overrides_in(fix):
    offered = re.match(r"Set (\S+=\S+(?: and \S+=\S+)*)\.(?: |$)", fix)
    return offered[1].replace(" and ", " ") if offered else None
