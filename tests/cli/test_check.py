"""`recipe check` on the shipped recipes: its exit status, and the setting that it blames.

These are kinds of mistake that users of verl and Tunix have reported. tests/frameworks has every rule.
"""

import pytest

from support.verl_jobs import STATIC, full

PPO = "verl-gsm8k-ppo --target h100x1"
TUNIX = "tunix-gsm8k-grpo --target v5e-8"


def check(cli, command_line):
    """Return the exit status and the errors of `recipe check`."""
    result = cli("check", *map(full, command_line.split()), "--json")
    return result.status, [problem for problem in result.json["problems"] if problem["severity"] == "error"]


@pytest.mark.parametrize(
    ("command_line", "blamed"),
    [
        (f"{PPO} critic.fsdp.grad_offload=true", "grad_offload"),  # Only older versions of verl have it.
        (f"{PPO} data.train_batchsize=128", "train_batch_size"),
        (f"{PPO} critic.optim.lr=small", "critic.optim.lr"),
        (f"{PPO} rollout.gpu_memory_utilization=60", "gpu_memory_utilization"),
        (f"{PPO} rollout.name=vllmm", "rollout.name"),
        (f"{PPO} rollout.tensor_model_parallel_size=4", "tensor_model_parallel_size"),
        (f"{PPO} --hardware h100x4 rollout.tensor_model_parallel_size=4", "14 is not divisible by 4"),
        (f"{PPO} algorithm.adv_estimator=rloo rollout.n=1", "rollout.n"),
        (f"{PPO} data.max_response_length=8000 actor.ppo_max_token_len_per_gpu=8192", "max_token_len"),
        (f"{PPO} rollout.max_model_len=1000", "max_model_len"),
        (f"{PPO} {STATIC} actor.ppo_micro_batch_size_per_gpu=5", "ppo_micro_batch_size_per_gpu"),
        (f"{PPO} {STATIC} --hardware h100x3 data.train_batch_size=256", "train_batch_size"),
        (f"{PPO} algorithm.use_pf_ppo=true", "use_pf_ppo"),
        ("verl-gsm8k-grpo --target h100x1 algorithm.filter_groups.enable=true", "filter_groups.metric"),
        (f"{TUNIX} mesh.fsdp=2 mesh.tp=2", "mesh"),
        (f"{TUNIX} mesh.fsdp=1 mesh.tp=8", "4 attention heads"),
    ],
    ids=lambda text: text.split()[-1],
)
def test_a_mistake_is_refused_by_name(cli, command_line, blamed):
    status, errors = check(cli, command_line)
    assert status == 2
    assert any(blamed in f"{error['key']} {error['message']} {error['fix']}" for error in errors), errors


@pytest.mark.parametrize(
    "command_line",
    [
        f"{PPO} critic.optim.lr=2e-5",  # YAML 1.1 would read this as text.
        f"{PPO} trainer.val_before_train=False",
        f"{TUNIX} mesh.fsdp=4 mesh.tp=2",
    ],
    ids=lambda text: text.split()[-1],
)
def test_what_only_looks_like_a_mistake_is_accepted(cli, command_line):
    assert check(cli, command_line) == (0, [])
