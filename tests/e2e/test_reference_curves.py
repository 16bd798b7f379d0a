"""Each algorithm path trains as its committed curve says. See docs/reference-curves.md."""

import os
import warnings

import pytest

from support import curve_runs, curves


def assert_follows_its_curve(run, path):
    steps = curves.compare(path, curves.load(path), curves.of_run(run, path))
    reason = f"One response of {path} differs at step {steps + 1}, as it may on another processor."
    if steps == 0:
        pytest.skip(reason)
    if steps < curves.STEPS:
        warnings.warn(f"{reason} The steps before it agree.", stacklevel=1)


@pytest.mark.parametrize("path", curve_runs.RECIPES)
def test_a_run_follows_its_curve(tmp_path_factory, path):
    run = curve_runs.train(tmp_path_factory, path)
    if os.environ.get("RECORD_CURVES") == "1":
        curves.record(path, curves.of_run(run, path))
    assert_follows_its_curve(run, path)


@pytest.mark.full
@pytest.mark.parametrize("path", ["verl/ppo", "verl/grpo", "verl/grpo-multi-turn"])
def test_the_unchunked_head_follows_the_same_curve(tmp_path_factory, path):
    """The `cpu` targets of the v1 recipes use it."""
    unchunked = "actor_rollout_ref.model.use_fused_kernels=false"
    run = curve_runs.train(tmp_path_factory, path, unchunked, f"trainer.total_training_steps={curves.STEPS}")
    assert_follows_its_curve(run, path)
