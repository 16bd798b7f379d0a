import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_recipes.base import schema
from rl_recipes.base.settings import Settings


def section(**properties):
    return {"type": "object", "additionalProperties": False, "properties": properties}


WORKER = section(
    lr={"type": "number", "exclusiveMinimum": 0, "maximum": 1, "default": 0.001},
    batch_size={"type": ["integer", "null"], "minimum": 1, "default": None},
    shuffle={"type": "boolean", "default": True},
)
SCHEMA = {
    "title": "trainer 1.0",
    "x-retired": {"*.old_size": ["It is gone.", "Set {key}_per_gpu."]},
    **section(
        actor=WORKER,
        plugin={"type": "string", "x-added": True},
        engine={"enum": ["vllm", "sglang"], "x-extended-by": "plugin"},
        name={"type": "string"},
        ranks={"type": "array", "items": {"type": "integer"}},
        kwargs={"type": "object", "default": {}},
        teachers={"type": "object", "additionalProperties": {"$ref": "#/properties/actor"}},
    ),
}


def validate(settings):
    return schema.validate(Settings.of(settings, lambda key: f"hparams.yaml:{len(key)}"), SCHEMA)


def test_valid_settings_pass_and_unset_keys_are_not_judged():
    assert (
        validate({"actor.lr": 1, "actor.batch_size": None, "kwargs.any.depth": [1], "teachers.a.lr": 0.1})
        == []
    )


@pytest.mark.parametrize(
    ("key", "value", "cause", "fix"),
    [
        ("actor.lr", "abc", 'a number, not the text "abc"', "The default is 0.001"),
        ("actor.lr", True, "a number, not true", "Use a number"),
        ("actor.lr", math.nan, "a number, not NaN", "Use a number"),
        ("actor.lr", math.inf, "a number, not Infinity", "Use a number"),
        ("actor.lr", 0, "above 0 and at most 1", "above 0 and at most 1"),
        ("actor.batch_size", 64.0, "a whole number or null", "Write 64."),
        ("actor.batch_size", True, "a whole number or null", "Use a whole number"),
        ("actor.batch_size", "None", "a whole number or null", "Write null"),
        ("actor.shuffle", "no", "true or false", "Write false"),
        ("actor.shuffle", 1, "true or false", "The default is true"),
        ("name", 7, "must be text", "'7'"),
        ("ranks", 0, "a list", "[0]"),
        ("ranks", [0, "a"], "Each item of ranks", "Use a whole number"),
        ("engine", "vlm", "no such choice", "Did you mean vllm? Use vllm or sglang."),
        ("actor", 3, "a section of keys", "Use a section"),
        ("teachers.a.lr", 2, "at most 1", "at most 1"),
        ("actor.batchsize", 8, "trainer 1.0 has no batchsize in actor", "Write actor.batch_size,"),
        ("actor.LR", 0.1, "has no LR", "Write actor.lr,"),
        ("acter.lr", 0.1, "has no acter", "Write actor.lr,"),
        ("shuffle", True, "has no shuffle", "Write actor.shuffle,"),
        ("teachers.a.batchsize", 8, "has no batchsize", "Write teachers.a.batch_size,"),
        ("actor.zzz", 1, "has no zzz", "The keys there are lr, batch_size, shuffle."),
        ("ranks.0", 1, "ranks is a single setting", "Set ranks as a whole"),
        ("engine.name", "vllm", "engine is a single setting", "Set engine as a whole"),
        ("actor.old_size", 1, "It is gone.", "Set actor.old_size_per_gpu."),
    ],
)
def test_problem_has_cause_fix_and_origin(key, value, cause, fix):
    (problem,) = validate({key: value})
    assert (problem.key, problem.severity, problem.origin) == (key, "error", f"hparams.yaml:{len(key)}")
    assert cause in problem.message
    assert fix in problem.fix


def test_all_problems_come_at_once():
    settings = {"actor.lr": -1, "actor.shuffle": True, "engine": "x", "nope": 1}
    assert [problem.key for problem in validate(settings)] == ["actor.lr", "engine", "nope"]


def test_a_plugin_turns_an_unknown_choice_into_a_warning():
    assert [problem.severity for problem in validate({"plugin": "mine", "engine": "mine"})] == ["warning"]


def test_defaults_are_flat():
    expected = {"actor.lr": 0.001, "actor.batch_size": None, "actor.shuffle": True, "kwargs": {}}
    assert schema.defaults(SCHEMA) == expected


def test_added_keys_are_those_outside_the_config_file():
    keys = ["actor.lr", "kwargs", "kwargs.a", "plugin", "teachers.a.lr"]
    assert [key for key in keys if schema.is_added(SCHEMA, key)] == ["kwargs.a", "plugin", "teachers.a.lr"]


@given(
    st.lists(st.sampled_from(["actor", "lr", "engine", "ranks", "teachers", "kwargs", "", "*"]), min_size=1),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3),
)
def test_any_setting_gives_at_most_one_complete_problem(names, value):
    problems = validate({".".join(names): value})
    assert len(problems) <= 1
    assert all(problem.message and problem.fix for problem in problems)
