"""For any settings, no rule crashes, and following the fixes ends in a valid job."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rl_recipes.base import schema
from rl_recipes.frameworks import verl
from support.verl_jobs import STATIC, full, job, random_case
from support.verl_rules import (
    NAMED_TEACHER,
    SEPARATE,
    overrides_in,
    problems,
)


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
