"""In a recipe, a key that verl passes over takes effect through the key that verl reads."""

import pytest

from rl_recipes.base import schema
from rl_recipes.estimates import verdict
from rl_recipes.frameworks import verl
from rl_recipes.frameworks.verl import shadowed_keys
from rl_recipes.frameworks.verl.rules import ignored_keys
from support.verl_jobs import full, job


@pytest.mark.parametrize(
    ("asked", "read"),
    [
        ("actor.grad_clip=0.5", {"actor.optim.clip_grad": 0.5}),
        ("critic.grad_clip=0.5", {"critic.optim.clip_grad": 0.5, "actor.optim.clip_grad": 1.0}),
        ("actor.clip_ratio=0.1", {"actor.clip_ratio_low": 0.1, "actor.clip_ratio_high": 0.1}),
        (
            "actor.clip_ratio=0.1 actor.clip_ratio_high=0.28",
            {"actor.clip_ratio_low": 0.1, "actor.clip_ratio_high": 0.28},
        ),
        ("actor.fsdp_config.strategy=fsdp2", {"actor.strategy": "fsdp2", "ref.strategy": "fsdp2"}),
        ("critic.fsdp.dtype=float16", {"critic.fsdp.mixed_precision.param_dtype": "float16"}),
        ("actor.use_remove_padding=false", {"model.use_remove_padding": False}),
        ("actor.use_fused_kernels=true", {"model.use_fused_kernels": True}),
        (
            "actor.use_torch_compile=false",
            {f"{each}.fsdp_config.use_torch_compile": False for each in ("actor", "ref")},
        ),
        ("actor.rollout_n=4", {"rollout.n": 4}),
        ("model.lora_rank=8 model.lora.alpha=64", {"model.lora_alpha": 64}),
        ("actor.grad_clip=${actor_rollout_ref.actor.clip_ratio}", {"actor.optim.clip_grad": 0.2}),
    ],
)
def test_the_key_takes_effect_in_a_recipe_and_draws_a_warning_on_a_bare_command_line(asked, read):
    made = job(asked, recipe=True)
    assert verl.check(made) == []
    assert {key: verl.effective(made)[full(key)] for key in read} == read
    assert {problem.severity for problem in verl.check(job(asked))} == {"warning"}


def test_the_link_is_in_the_command_only_where_it_is_needed():
    plain, same, other, later = (
        set(verl.command(job(each, recipe=True)))
        for each in ("", "actor.grad_clip=1.0", "actor.grad_clip=0.5", "actor.grad_clip=${oc.env:CLIP}")
    )
    assert same - plain == {full("actor.grad_clip=1.0")}
    for command in (other, later):
        (link,) = (each for each in command if "clip_grad" in each)
        assert "${actor_rollout_ref.actor.grad_clip}" in link


def test_an_invalid_value_is_reported_once():
    (problem,) = verl.check(job("actor.grad_clip=high", recipe=True))
    assert problem.key == full("actor.grad_clip")


def test_memory_follows_the_link():
    linked, direct, plain = (
        verdict.estimate(job(each, recipe=True))
        for each in ("actor.use_fused_kernels=true", "model.use_fused_kernels=true", "")
    )
    assert linked == direct != plain


@pytest.mark.parametrize("both", [[], [full("model.use_remove_padding=false")]])
def test_fit_keeps_the_two_keys_in_step(cli, both):
    asked = ["verl-gsm8k-ppo@v1", "--target", "l4x1", full("actor.use_remove_padding=false"), *both]
    fitted = cli("fit", *asked, "--json").json["overrides"]
    assert full("actor.use_remove_padding=true") in fitted
    assert cli("check", *asked, *fitted).status == 0


def test_the_tables_name_keys_that_verl_has():
    keys = [key for each in shadowed_keys.SHADOWED for key in (each.key, each.winner)] + [
        each.key for each in ignored_keys.IGNORED_KEYS
    ]
    assert set(keys) <= set(schema.defaults(job().image.schema))
