"""Settings at the edge of a rule, which it must accept on one side and refuse on the other."""

import pytest

from rl_recipes.inputs import models
from support.verl_jobs import OVERLONG, PENALTY, full
from support.verl_rules import (
    DISTIL,
    FILTER,
    FP16,
    GRPO,
    RATE_LIMITED,
    SUM_NORM,
    UNEVEN,
    problems,
)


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
        ("h100x1!", f"{RATE_LIMITED} reward.max_concurrent=8 reward.max_rpm=0.5 reward.max_tpm=null"),
        ("t4x1!", FP16),
        ("h100x2", UNEVEN),
        ("h100x1!", f"trainer.use_v1=false actor.{SUM_NORM}"),
        ("h100x1!", f"{FILTER} algorithm.filter_groups.metric=strict"),
        ("h100x1", f"{FILTER} algorithm.filter_groups.metric=acc"),
        ("h100x1", f"{FILTER} {PENALTY} {OVERLONG}.log=true algorithm.filter_groups.metric=overlong"),
        ("h100x1", f"reward.reward_manager.name=dapo {OVERLONG}.enable=false {OVERLONG}.len=512"),
        (
            "h100x1",
            "reward.reward_manager={source:importlib,name:Mine,module:{path:mine.py}} "
            "reward.reward_kwargs.any=1",
        ),
        ("h100x1!", "actor.clip_ratio=0.1 actor.clip_ratio_low=0.2 actor.clip_ratio_high=0.28"),
        ("h100x1!", "data.truncation=left actor.grad_clip=${actor_rollout_ref.actor.optim.clip_grad}"),
    ],
)
def test_near_miss_is_accepted(hardware, changes):
    assert problems(changes, hardware) == []


def test_a_replica_may_cover_whole_nodes_but_not_part_of_one():
    llama = models.KNOWN_SHAPES["meta-llama/Llama-3.1-8B-Instruct"]
    assert problems("rollout.tensor_model_parallel_size=16", "h100x8", nodes=2, shape=llama) == []
    sizes = "data.train_batch_size=96 actor.ppo_mini_batch_size=48 rollout.tensor_model_parallel_size=4"
    (problem,) = problems(sizes, "h100x6", nodes=2, shape=llama)
    assert "second node" in problem.message


def test_only_the_released_recipe_may_leave_its_loss_unscaled(cli, repository):
    released = ["verl-toolcall-grpo@v1", "--target", "h100x4"]
    assert cli("check", *released, full("actor.optim.lr=2e-5")).status == 0
    for command in (["check", *released, full(f"actor.{SUM_NORM}")], ["new", "mine", "--from", *released]):
        result = cli(*command)
        assert (result.status, "loss_scale_factor" in result.text) == (2, True)
