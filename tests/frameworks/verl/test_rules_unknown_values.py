"""What the rules report where a value is a default, is invalid, or cannot be known."""

from dataclasses import replace

from rl_recipes.frameworks import verl
from support.verl_jobs import full, job
from support.verl_rules import (
    GRPO,
    problems,
)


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
