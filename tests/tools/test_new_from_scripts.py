"""Command lines like those of verl's examples pass `check`, and become recipes with the same settings."""

import pytest

from support.verl_jobs import STATIC, full
from support.verl_scripts import assert_becomes_the_same_recipe

COMMON = """
    data.train_files=[sums/train.parquet,proofs/train.parquet] data.val_files=sums/test.parquet
    data.train_batch_size=192 data.max_prompt_length=768 data.max_response_length=1280
    data.filter_overlong_prompts=True data.truncation=error model.path=Qwen/Qwen2.5-1.5B-Instruct
    actor.optim.lr=2e-6 actor.ppo_mini_batch_size=96 actor.use_dynamic_bsz=True rollout.name=vllm
    trainer.n_gpus_per_node=8 trainer.logger=["console","wandb"] trainer.save_freq=25 trainer.total_epochs=2
"""
GRPO = "algorithm.adv_estimator=grpo rollout.n=6"
TEACHER = "distillation.teacher_models.teacher_model"
SCRIPTS = {
    "ppo": """critic.model.path=Qwen/Qwen2.5-1.5B-Instruct critic.optim.lr=2e-5
        critic.ppo_max_token_len_per_gpu=8192""",
    "reinforce": "algorithm.adv_estimator=reinforce_plus_plus algorithm.use_kl_in_reward=True",
    "gspo": f"""{GRPO} actor.policy_loss.loss_mode=gspo actor.loss_agg_mode=seq-mean-token-mean
        actor.clip_ratio_low=2e-4 actor.clip_ratio_high=5e-4""",
    "two-nodes": f"""{GRPO} {STATIC} trainer.nnodes=2 model.path=my-team/large-model actor.strategy=fsdp2
        actor.fsdp_config.fsdp_size=8 actor.fsdp_config.offload_policy=True actor.use_kl_loss=True
        rollout.tensor_model_parallel_size=8 trainer.default_local_dir=/mnt/checkpoints""",
    "shared-prefixes": f"{GRPO} {STATIC} actor.use_prefix_grouper=True model.use_remove_padding=False",
    "vision-lora": f"""{GRPO} model.path=my-team/vision-model data.image_key=pictures model.lora_rank=16
        model.exclude_modules=.*visual.* rollout.layered_summon=True""",
    "distillation": f"""algorithm.adv_estimator=grpo distillation.enabled=True distillation.nnodes=1
        distillation.n_gpus_per_node=4 {TEACHER}.model_path=my-team/teacher {TEACHER}.inference.name=vllm
        {TEACHER}.inference.max_model_len=2049 distillation.distillation_loss.loss_mode=k1
        distillation.distillation_loss.use_policy_gradient=True""",
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_passes_and_becomes_a_recipe_with_the_same_settings(cli, repository, kind):
    settings = dict(full(text).split("=", 1) for text in f"{COMMON} {SCRIPTS[kind]}".split())
    arguments, nodes = (
        [f"{key}={value}" for key, value in settings.items()],
        int(settings.get("trainer.nnodes", 1)),
    )
    checked = cli("check", "--framework", "verl", "--hardware", "h100x8", "--nodes", nodes, *arguments)
    assert checked.status == 0, checked.text
    assert_becomes_the_same_recipe(cli, kind, arguments, gpus=8, nodes=nodes)
