"""verl jobs for tests, made from overrides alone, so that they do not move with the shipped recipes."""

import random
from dataclasses import replace

from rl_recipes.inputs import models
from rl_recipes.jobs import selection
from rl_recipes.jobs.selection import Selection

PREFIXES = {
    "actor.": "actor_rollout_ref.actor.",
    "ref.": "actor_rollout_ref.ref.",
    "rollout.": "actor_rollout_ref.rollout.",
    "model.": "actor_rollout_ref.model.",
}

PPO = """
    model.path=Qwen/Qwen2.5-0.5B-Instruct critic.model.path=Qwen/Qwen2.5-0.5B-Instruct
    data.train_batch_size=256 data.max_prompt_length=1024 data.max_response_length=512
    rollout.name=vllm rollout.tensor_model_parallel_size=1
    actor.ppo_mini_batch_size=64 actor.use_dynamic_bsz=true algorithm.use_kl_in_reward=true
    trainer.save_freq=50
"""
STATIC = """
    actor.use_dynamic_bsz=false actor.ppo_micro_batch_size_per_gpu=1 critic.ppo_micro_batch_size_per_gpu=1
    rollout.log_prob_micro_batch_size_per_gpu=1 ref.log_prob_micro_batch_size_per_gpu=1
"""
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
PENALTY = f"""
    reward.reward_manager.name=dapo ++reward.reward_kwargs.max_resp_len=512 ++{OVERLONG}.enable=true
    ++{OVERLONG}.len=128 ++{OVERLONG}.penalty_factor=1.0 ++{OVERLONG}.log=false
"""


def full(text):
    """Tests leave `actor_rollout_ref.` out."""
    short = next((short for short in PREFIXES if text.startswith(short)), None)
    return PREFIXES[short] + text.removeprefix(short) if short else text


def job(overrides="", hardware="h100x1", nodes=None, *, recipe=False, shape=None):
    """A valid PPO job with changes: a bare command line, or one over a shipped recipe's image and task."""
    texts = [full(text) for text in f"{PPO} {overrides}".split()]
    if recipe:
        shipped = selection.resolve(
            Selection(name="verl-gsm8k-ppo@v1", hardware=hardware, nodes=nodes)
        ).recipe
        texts = [text for text in texts if not text.startswith("critic.model.path=")]
        target = shipped.targets["cpu" if hardware == "cpu" else "h100x1"]
        nothing = type(target.overrides)()
        made = selection.of_target(
            replace(shipped, hparams=nothing),
            replace(target, overrides=nothing),
            Selection(hardware=hardware, nodes=nodes, overrides=texts),
        )
    else:
        made = selection.resolve(Selection(framework="verl", hardware=hardware, nodes=nodes, overrides=texts))
    return replace(made, model=models.Model(made.model.id, shape=shape)) if shape else made


# Values on both sides of the rules. Any mix of them passes the schema.
CHOICES = {
    "data.train_batch_size": [24, 96, 100, 256, 512],
    "data.max_response_length": [256, 4096, 20000],
    "actor.ppo_mini_batch_size": [6, 12, 24, 32, 128],
    "actor.use_dynamic_bsz": [True, False],
    "actor.ppo_micro_batch_size_per_gpu": [1, 2, 3, "null"],
    "actor.ppo_max_token_len_per_gpu": [1024, 8192, 40000],
    "actor.use_kl_loss": [True, False],
    "actor.strategy": ["fsdp", "fsdp2"],
    "actor.ulysses_sequence_parallel_size": [1, 2, 4],
    "actor.fsdp_config.fsdp_size": [-1, 2, 4],
    "actor.fsdp_config.mixed_precision.param_dtype": ["bf16", "fp16"],
    "actor.optim.override_optimizer_config.eps": ["1e-8"],
    "actor.loss_agg_mode": ["token-mean", "seq-mean-token-sum"],
    "actor.checkpoint.save_contents": ["[model]", "[model,hf_model]"],
    "ref.log_prob_use_dynamic_bsz": [True, False],
    "ref.log_prob_micro_batch_size_per_gpu": [1, 5, "null"],
    "rollout.log_prob_use_dynamic_bsz": [True, False],
    "rollout.log_prob_micro_batch_size_per_gpu": [2, 7, "null"],
    "rollout.n": [1, 2, 5],
    "rollout.tensor_model_parallel_size": [1, 2, 4],
    "rollout.data_parallel_size": [1, 2],
    "rollout.expert_parallel_size": [1, 2],
    "rollout.pipeline_model_parallel_size": [1, 2],
    "rollout.max_model_len": ["null", 1024, 30000],
    "rollout.temperature": [0, 0.7],
    "rollout.val_kwargs.do_sample": [True, False],
    "rollout.engine_kwargs.vllm.swap_space": [0],
    "rollout.limit_images": [1],
    "model.use_remove_padding": [True, False],
    "model.lora_rank": [0, 32, 1024],
    "model.mtp.num_speculative_tokens": [2],
    "critic.enable": ["null", True, False],
    "critic.use_dynamic_bsz": [True, False],
    "critic.ppo_mini_batch_size": [8, 48, 600, "${actor_rollout_ref.actor.ppo_mini_batch_size}"],
    "critic.ppo_micro_batch_size_per_gpu": [1, 3, "null"],
    "critic.fsdp.ulysses_sequence_parallel_size": [1, 2],
    "algorithm.adv_estimator": ["gae", "grpo", "rloo"],
    "algorithm.use_kl_in_reward": [True, False],
    "trainer.experiment_name": [
        "7",
        "'007'",
        "${.project_name}-lr${actor_rollout_ref.actor.optim.lr}",
    ],
}


def random_case(seed):
    """Overrides and hardware for `job`. About one case in three is valid."""
    pick = random.Random(seed)
    changes = [
        f"{key}={pick.choice(CHOICES[key])}" for key in pick.sample(sorted(CHOICES), pick.randint(2, 7))
    ]
    return " ".join([pick.choice(["", STATIC]), *changes]), f"h100x{pick.choice([1, 2, 4, 4, 6, 8, 8])}"
