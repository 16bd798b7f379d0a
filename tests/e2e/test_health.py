"""Real runs with a fault put in, and what `recipe status` makes of each."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from rl_trainer.checkpoints import CheckpointFolder
from rl_trainer.durable import step_of
from support import disks, real, stand_in, tiny

HPARAMS = {
    "tunix": {
        "batch_size": 4,
        "grpo_config": {"num_generations": 4, "beta": 0},
        "rollout_config": {"max_prompt_length": 16, "max_tokens_to_generate": 8},
        "rl_training_config": {"max_steps": 8, "checkpointing_options": {"save_interval_steps": 2}},
    },
    "verl": {
        "data": {"train_batch_size": 8, "max_prompt_length": 16, "max_response_length": 8},
        "actor_rollout_ref.actor": {"ppo_mini_batch_size": 8, "use_dynamic_bsz": True},
        "trainer": {"total_training_steps": 5, "val_before_train": False},
    },
}
# The fault runs in the reward function, once `steps` steps are on record.
TASK = """{task}
import pathlib, time

share_of_digits = compute_score


def compute_score(**row):
    series = pathlib.Path("metrics.jsonl")
    steps = len(series.read_text().splitlines()) if series.exists() else 0
    {fault}
    return share_of_digits(**row)
"""


@pytest.fixture
def write(tmp_path):
    def recipe_with(framework, fault="pass"):
        real.python_of(f"{framework}-cpu@v1")
        tiny.write_recipe(
            tmp_path, framework, HPARAMS[framework], task=TASK.format(task=tiny.TASK, fault=fault)
        )
        return tmp_path

    return recipe_with


def status(run, *options):
    return json.loads(real.recipe("status", run, "--json", *options).stdout)


@pytest.mark.parametrize("framework", ["tunix", pytest.param("verl", marks=pytest.mark.full)])
def test_a_reward_that_throws(write, framework):
    repository = write(framework, "if steps == 2: raise LookupError('no rubric')")
    real.recipe("tiny", "--output", "run", cwd=repository, status=1)
    found = status(repository / "run")
    assert (found["health"], found["steps"], found["cause"]["kind"]) == ("failed", 2, "reward-function")
    log = (repository / "run/train.log").read_bytes()
    lines = log.decode().split("\n")
    assert found["cause"]["message"] == "LookupError: no rubric"
    assert lines[found["cause"]["line"] - 1].endswith("LookupError: no rubric")

    (repository / "bare.log").write_bytes(log)
    assert status(repository / "bare.log")["cause"] == found["cause"]


EVERY_STEP = {
    "tunix": [
        "rl_training_config.checkpointing_options.save_interval_steps=1",
        "rl_training_config.checkpointing_options.max_to_keep=2",
    ],
    "verl": ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=2", "trainer.total_training_steps=8"],
}


def test_a_nan_in_the_weights_fails_the_run_and_is_never_saved(write):
    repository = write("tunix")
    weights = load_file(repository / "model/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = float("nan")
    save_file(weights, repository / "model/model.safetensors", {"format": "pt"})
    real.recipe("tiny", "--output", "run", cwd=repository, status=1)
    found = status(repository / "run")
    assert (found["state"], found["health"], found["steps"]) == ("failed", "diverged", 2)
    assert "learning rate" in found["cause"]["fix"]
    assert CheckpointFolder.of("tunix", repository / "run").survey() == []


@pytest.mark.full
@pytest.mark.parametrize("framework", ["tunix", "verl"])
def test_the_first_nan_reward_stops_the_run_and_names_its_row(write, framework):
    repository = write(framework, "if steps == 2: return float('nan')")
    run = json.loads(
        real.recipe(
            "tiny", "--output", "run", "--json", *EVERY_STEP[framework], cwd=repository, status=1
        ).stdout
    )
    assert run["cause"]["kind"] == "reward-function"
    assert re.search(r"returned nan for generated row \d+,", run["cause"]["message"])
    assert (stand_in.steps(repository / "run"), step_of(Path(run["checkpoint"]))) == ([1, 2], 2)


@pytest.mark.full
def test_verl_stops_once_its_gradients_stay_infinite_and_prunes_no_sound_checkpoint(write):
    repository = write("verl", "if steps >= 2: return 3e38")  # Finite, until the advantages are summed.
    real.recipe("tiny", "--output", "run", *EVERY_STEP["verl"], cwd=repository, status=1)
    found = status(repository / "run")
    assert (found["state"], found["health"], found["steps"]) == ("failed", "diverged", 5)
    assert CheckpointFolder.of("verl", repository / "run").latest().name == "global_step_2"
    assert json.loads(real.recipe("export", "run", "--json", cwd=repository).stdout)["step"] == 2


@pytest.mark.full
@pytest.mark.parametrize("patience", [["--stalled-after", "3"], []])
def test_a_constant_reward_and_then_a_hang(write, patience):
    repository = write("tunix", "time.sleep(3600 * (steps == 6)); return 0.5")
    run = repository / "run"
    with subprocess.Popen(real.offline(real.RECIPE, "tiny", "--output", run), cwd=repository) as runner:
        try:
            stand_in.wait_for(lambda: runner.poll() is not None or len(stand_in.steps(run)) == 6, 600)
            found = status(run, "--stalled-after", "3600")
            assert (found["state"], found["health"], found["last_reward"]) == ("running", "not-learning", 0.5)
            stand_in.wait_for(lambda: status(run, *patience)["health"] == "stalled", 900)
        finally:
            runner.terminate()
    found = status(run)
    assert (found["state"], found["health"], found["cause"]) == ("cancelled", "not-learning", None)


@pytest.mark.full
def test_a_full_disk(write):
    commands = ["recipe tiny --output disk/run --force", "recipe status disk/run --json"]
    found = json.loads(disks.on_small_disk(write("tunix"), 2500, *commands))
    assert (found["state"], found["health"], found["cause"]["kind"]) == (
        "failed",
        "failed",
        "checkpoint-write",
    )
    assert found["steps"] >= 2 and found["cause"]["line"]


def test_a_disk_so_full_that_it_takes_no_more_of_the_log(tmp_path, monkeypatch):
    stand_in.install(tmp_path, monkeypatch)
    fill = "subprocess.run('cat /dev/zero > big; seq 9000', shell=True)"
    monkeypatch.setenv("STAND_IN", f"if step == 3: {fill}; Path('more').write_text('x')")
    commands = ["recipe tiny --output disk/run --force", "recipe status disk/run --json"]
    found = json.loads(disks.on_small_disk(tmp_path, 4000, *commands))
    assert (found["state"], found["cause"]["kind"]) == ("failed", "checkpoint-write")
    assert found["cause"]["line"] > 9000
