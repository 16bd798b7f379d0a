"""Effective values, the generated schema, and the command line."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_recipes.base import overrides, schema
from rl_recipes.base.settings import Settings
from rl_recipes.frameworks import verl
from rl_recipes.frameworks.verl import references
from rl_recipes.frameworks.verl.references import UnknownValue
from support.verl_jobs import full, job

SCHEMA = job().image.schema
DEFAULTS = schema.defaults(SCHEMA)


def errors(changes, **options):
    return [problem for problem in verl.check(job(changes, **options)) if problem.severity == "error"]


@pytest.mark.parametrize(
    ("changes", "key", "value"),
    [
        ("", "rollout.response_length", 512),
        ("", "critic.ppo_mini_batch_size", 64),
        ("", "ref.log_prob_use_dynamic_bsz", True),
        ("", "critic.ppo_infer_max_token_len_per_gpu", 32768),
        ("", "trainer.default_local_dir", "checkpoints/verl_examples/gsm8k"),
        ("critic.ppo_max_token_len_per_gpu=9", "critic.forward_max_token_len_per_gpu", 9),
        ("rollout.max_model_len=${data.max_prompt_length}", "rollout.max_model_len", 1024),
        ("rollout.max_model_len=${oc.select:no.such,4096}", "rollout.max_model_len", 4096),
        ("trainer.experiment_name=n${..actor_rollout_ref.rollout.n}", "trainer.experiment_name", "n1"),
        ("model.override_config.a.b=1", "model.override_config", {"a": {"b": 1}}),
    ],
)
def test_effective_value(changes, key, value):
    assert verl.effective(job(changes))[full(key)] == value


def test_every_default_resolves_and_passes_the_schema():
    config = verl.effective(job())
    values = {key: config[key] for key in DEFAULTS if not isinstance(config[key], dict)}
    assert len(values) > 1000
    assert schema.validate(Settings.of(values, "default"), SCHEMA) == []


@given(
    st.lists(st.sampled_from(["${", "}", "{", "\\", "a", ".", ":", ",", "oc.select:", "'", "["])).map("".join)
)
def test_any_reference_resolves_or_is_called_broken(text):
    with contextlib.suppress(references.InvalidReference):
        resolved = references.resolve(text, "key", {"a": 1}.__getitem__)
        assert (resolved == text) == ("${" not in text)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("${HOME}/runs", "does not have"),
        ("${trainer.experiment_name}", "circle"),
        (r"'\${text}'", "twice"),
        ("${eval:1}", "no resolver called eval"),
        ("'${open'", "never closed"),
        ("'${oc.env:NAME,a=b}'", "OmegaConf cannot read it"),
        ("${oc.select:a,b,c}", "a key and"),
        ("${critic.ppo_infer_max_token_len_per_gpu}", "does not have"),
    ],
)
def test_broken_reference(value, cause):
    (problem,) = errors(f"trainer.experiment_name={value}")
    assert cause in problem.message


def test_a_reference_is_judged_by_its_value():
    (problem,) = errors("actor.optim.lr=${trainer.project_name}")
    assert "must be a number" in problem.message


def test_a_value_from_the_environment_is_unknown_but_not_wrong():
    changes = "data.train_batch_size='${oc.decode:${oc.env:BATCH}}'"
    assert errors(changes) == []
    with pytest.raises(UnknownValue):
        verl.effective(job(changes))["data.train_batch_size"]


@pytest.mark.parametrize(
    ("ending", "value", "at_least"),
    [
        (".lr", "abc", 2),
        (".lr", "-1e-6", 2),
        (".lr", "1e6", 2),
        (".lr", "nan", 2),
        ("gpu_memory_utilization", "1.7", 6),
        ("gpu_memory_utilization", "0", 6),
        (".top_p", "1.5", 4),
        ("_ratio", "-0.1", 9),
        ("batch_size", "0", 8),
        ("_per_gpu", "true", 10),
        ("_parallel_size", "0", 20),
        ("dtype", "bf17", 15),
        (".strategy", "fspd", 6),
    ],
)
def test_a_bad_value_is_refused_wherever_its_kind_of_key_is(ending, value, at_least):
    keys = [key for key in DEFAULTS if key.endswith(ending) and not ("turbo" in key or ".lora." in key)]
    settings = Settings.of(dict.fromkeys(keys, overrides.parse(f"key={value}").value), "test")
    assert len(keys) >= at_least
    assert [problem.key for problem in schema.validate(settings, SCHEMA)] == keys


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("actor.ppo_mini_batchsize=8", "actor_rollout_ref.actor.ppo_mini_batch_size"),
        ("actor.lr=1e-6", "actor_rollout_ref.actor.optim.lr"),
        ("actor.lora_rank=8", "actor_rollout_ref.model.lora_rank"),
        ("critic.fsdp_config.param_offload=true", "critic.fsdp.param_offload"),
        ("critic.model.fsdp_config.param_offload=true", "critic.fsdp"),
        ("+actor_rollout_ref.ref.fsdp_config.grad_offload=true", "param_offload"),
        ("+actor_rollout_ref.ref.clip_ratio=0.1", "actor_rollout_ref.actor.clip_ratio"),
        ("++trainer.total_steps=5", "trainer.total_training_steps"),
        ("actor.ppo_micro_batch_size=8", "ppo_micro_batch_size_per_gpu"),
        ("critic.ppo_micro_batch_size=8", "critic.ppo_micro_batch_size_per_gpu"),
        ("ref.log_prob_micro_batch_size=8", "log_prob_micro_batch_size_per_gpu"),
        ("custom_reward_function.path=mine.py", "reward.custom_reward_function.path"),
        ("reward_model.enable=true", "reward.reward_model.enable"),
        ("rollout.name=vlm", "Did you mean vllm?"),
        ("reward.reward_model.rollout.name=vlm", "Did you mean vllm?"),
        ("algorithm.adv_estimator=GRPO", "grpo"),
        ("actor.policy_loss.loss_mode=gpso", "gspo"),
        ("trainer.logger=[console,wanb]", "Did you mean wandb?"),
        ("trainer.logger=wanb", "Did you mean wandb?"),
        ("critic.optim.optimizer=Adamw", "Did you mean AdamW?"),
        ("rollout.agent.default_agent_loop=tool", "tool_agent"),
        ("rollout.mode=sync", "async"),
    ],
)
def test_one_mistake_gives_one_problem_with_advice(change, advice):
    (problem,) = errors(change)
    assert problem.key == full(change).lstrip("+").partition("=")[0]
    assert advice in problem.fix


def test_a_custom_data_set_may_have_its_own_keys():
    assert errors("+data.mine=1")
    assert not errors("+data.mine=1 data.custom_cls.path=mine.py")


def test_command_has_a_plus_only_where_hydra_needs_one():
    changes = (
        "++trainer.total_epochs=2 +trainer.save_freq=3 rollout.limit_images=1 trainer.project_name='007'"
    )
    command = verl.command(job(changes, recipe=True))
    assert command[:3] == ["python", "-m", "verl.trainer.main_ppo"]
    assert {
        "trainer.total_epochs=2",
        "trainer.save_freq=3",
        "+actor_rollout_ref.rollout.limit_images=1",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        "actor_rollout_ref.model.path=inputs/model",
        "trainer.n_gpus_per_node=1",
    } <= set(command)
    settings = [overrides.parse(text) for text in command[3:]]
    assert len({each.key for each in settings}) == len(settings)
    assert overrides.Override("trainer.project_name", "007") in settings


def test_a_recipe_cannot_set_what_the_runner_wires():
    (problem,) = errors("hydra.run.dir=mine", recipe=True)
    assert "would be lost" in problem.message
    assert not errors("hydra.run.dir=mine")


def test_a_key_that_the_command_line_cannot_carry_is_refused():
    (problem,) = errors("reward.custom_reward_function.reward_kwargs={a/b:1}")
    assert "not a valid key" in problem.message


def test_the_critics_batch_keys_reach_its_engine_in_a_recipe():
    config = verl.effective(job("critic.ppo_max_token_len_per_gpu=4096", recipe=True))
    assert config["critic.ppo_infer_max_token_len_per_gpu"] == 4096


def test_data_limits():
    limits = verl.data_limits(job("data.filter_overlong_prompts=true data.train_max_samples=300"))
    assert (limits.prompt_tokens, limits.batch_rows, limits.max_rows) == (1024, 256, 300)
    assert limits.drops_long_prompts
    assert verl.data_limits(job("data.train_batch_size=abc")) is None
