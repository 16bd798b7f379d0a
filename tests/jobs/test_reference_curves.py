"""Which curve covers a job, and how tests/e2e/test_reference_curves.py judges a run."""

import json
import shutil

import pytest

from rl_recipes.base import catalog
from rl_recipes.jobs import frameworks, reference_curves
from rl_recipes.jobs.selection import Selection, resolve
from support import curve_runs, curves

PPO = "verl/ppo"
VERL_PATHS = {path for path in curve_runs.RECIPES if path.startswith("verl/")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    copy = shutil.copytree(reference_curves.FOLDER, tmp_path / "curves")
    monkeypatch.setattr(reference_curves, "FOLDER", copy)
    monkeypatch.setattr(curves, "FOLDER", copy)
    return copy


def test_every_shipped_recipe_has_a_curve_and_every_curve_a_run():
    jobs = [resolve(Selection(str(entry), "cpu")) for entry in catalog.entries("recipe")]
    taken = {f"{job.framework}/{frameworks.load(job.framework).algorithm_path(job)}" for job in jobs}
    committed = {f"{file.parent.name}/{file.stem}" for file in reference_curves.FOLDER.glob("*/*")}
    assert taken == committed == set(curve_runs.RECIPES)


@pytest.mark.parametrize(
    ("recipe", "overrides", "covering"),
    [
        ("verl-gsm8k-ppo@v1", (), {PPO}),
        ("verl-toolcall-grpo", (), {"verl/grpo"}),
        ("verl-terminal-grpo", (), {"verl/grpo-multi-turn"}),
        ("tunix-gsm8k-grpo", (), {"tunix/grpo"}),
        ("verl-gsm8k-grpo", ("algorithm.adv_estimator=rloo",), VERL_PATHS),
    ],
)
def test_a_digest_changes_with_the_curves_that_cover_the_job(folder, recipe, overrides, covering):
    job = resolve(Selection(recipe, "cpu", overrides=overrides))

    def changes_digest(path):
        before, curve = reference_curves.digest(job), curves.load(path)
        curve[-1]["grad_norm"] *= 2
        curves.record(path, curve)
        return reference_curves.digest(job) != before

    assert set(filter(changes_digest, curve_runs.RECIPES)) == covering


def test_a_digest_outlasts_a_new_layout_and_a_recording_within_the_tolerance(folder):
    job = resolve(Selection("verl-gsm8k-ppo", "cpu"))
    before, curve = reference_curves.digest(job), curves.load(PPO)
    (folder / f"{PPO}.json").write_text(json.dumps(curve, sort_keys=True))
    curve[0]["grad_norm"] *= 1 + curves.RELATIVE_TOLERANCE / 2
    curves.record(PPO, curve)
    assert reference_curves.digest(job) == before


@pytest.mark.parametrize("value", [0.125, "nan", None])
def test_a_failure_names_the_figure_the_step_both_values_and_the_fix(value):
    expected, actual = curves.load(PPO), curves.load(PPO)
    actual[2]["loss"] = value
    with pytest.raises(AssertionError) as failure:
        curves.compare(PPO, expected, actual)
    assert f"step 3: loss is {value}, and the curve has {expected[2]['loss']}" in str(failure.value)
    assert "RECORD_CURVES=1" in str(failure.value)


def resampled_at_step_3(responses):
    curve = curves.load(PPO)
    curve[2]["responses"] = " ".join(["other"] * responses + curve[2]["responses"].split()[responses:])
    curve[2]["loss"] += 1
    curve[3]["responses"] = "other"
    return curve


def test_one_changed_response_ends_the_comparison_and_two_fail_it():
    assert curves.compare(PPO, curves.load(PPO), curves.load(PPO)) == curves.STEPS
    assert curves.compare(PPO, curves.load(PPO), resampled_at_step_3(1)) == 2
    with pytest.raises(AssertionError, match="step 3: 2 of the sampled responses differ"):
        curves.compare(PPO, curves.load(PPO), resampled_at_step_3(2))


def test_one_changed_response_does_not_excuse_an_earlier_step():
    actual = resampled_at_step_3(1)
    actual[1]["grad_norm"] *= 1 + 2 * curves.RELATIVE_TOLERANCE
    with pytest.raises(AssertionError, match="step 2: grad_norm"):
        curves.compare(PPO, curves.load(PPO), actual)
