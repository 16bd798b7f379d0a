"""Mistakes in what a user brings to a recipe, which would otherwise show only in the trainer."""

from pathlib import Path

import pytest

from rl_recipes.jobs import selection
from rl_recipes.jobs.selection import Selection
from support import git, tiny

CPU = ["verl-gsm8k-ppo", "--target", "cpu"]
REWARD = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n    return 1.0\n"
PATH = "reward.custom_reward_function.path=reward.py"
HPARAMS = {"batch_size": 8, "rl_training_config": {"max_steps": 2}}


def errors(cli, *arguments):
    found = cli(*arguments, "--json").json["problems"]
    return [f"{each['message']} {each['fix']}" for each in found if each["severity"] == "error"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import torch\n" + REWARD, None),
        ("from verl.utils.reward_score.gsm8k import compute_score\n", None),
        ("async def compute_score(solution_str, *, mine=1, **rest): ...\n", None),
        ("def score(): ...\n", "no function compute_score"),
        ("def compute_score(solution_str, ground_truth): ...\n", "all by name"),
        ("def compute_score(*, weight, **rest): ...\n", "weight"),
        ("def compute_score(:\n", "Mend the code"),
    ],
)
def test_a_reward_file_is_checked_without_running_it(cli, repository, code, words):
    Path("reward.py").write_text(code)
    found = errors(cli, "check", *CPU, PATH)
    assert [words in each for each in found] == ([True] if words else [])


def test_a_reward_brings_its_modules_and_leaves_the_old_rewards_arguments(cli, repository):
    Path("reward.py").write_text("from helper import compute_score\n")
    Path("helper.py").write_text(REWARD)
    job = selection.resolve(Selection(CPU[0], "cpu", overrides=[PATH]))
    assert "helper.py" in job.code_files
    assert not [key for key in job.settings if "reward_kwargs" in key]
    Path("my.csv").write_text("prompt,answer\n" + "a,b\n" * 20)
    assert errors(cli, "new", "mine", "--from", *CPU, "--task", "reward.py", "--data", "my.csv") == []
    assert Path("recipes/mine/v1/helper.py").exists()


def test_plain_rows_need_a_reward(cli, repository):
    Path("my.csv").write_text("prompt,answer\n" + "a,b\n" * 20)
    tiny.write_recipe(
        repository, "verl", {"reward.custom_reward_function.path": None, "data.train_batch_size": 2}
    )
    assert any("No reward is named" in each for each in errors(cli, "check", "tiny", "--data", "my.csv"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ('COLUMNS = ["prompt", "answer"]', "not a dict of lists"),
        ('COLUMNS = {"answer": [], "prompt": []}', "which of COLUMNS is the prompt"),
        ("raise SystemExit(0)", "SystemExit"),
        ("print('loading')\ndef example(row):\n    print(row)\n    return 'a', 'b'", None),
    ],
)
def test_task_code_cannot_break_the_json_or_swap_the_columns(cli, repository, code, words):
    tiny.write_recipe(repository, "tunix", HPARAMS, task=f"{tiny.TASK}\n{code}\n")
    assert [words in each for each in errors(cli, "check", "tiny")] == ([True] if words else [])


def test_a_file_beside_the_task_is_carried_and_locked(cli, repository):
    answers = tiny.write_recipe(repository, "tunix", HPARAMS) / "answers.json"
    answers.write_text("[1]")
    assert cli("lock").status == cli("lock", "--check").status == 0
    assert selection.resolve(Selection("tiny")).code_files["answers.json"] == answers
    answers.write_text("[2]")
    assert cli("lock", "--check").status != 0


def test_a_shape_left_over_from_another_model_is_refused(cli, repository):
    assert cli("new", "mine", "--from", "verl-gsm8k-ppo").status == 0
    path = Path("recipes/mine/v1/recipe.yaml")
    path.write_text(path.read_text().replace("Qwen2.5-0.5B", "Qwen2.5-14B"))
    assert "gives layers: 24, and Qwen/Qwen2.5-14B-Instruct has 48" in errors(cli, "check", "mine")[0]


def test_the_epochs_must_last_for_the_steps(cli):
    asked = ["check", "verl-gsm8k-grpo", "--target", "h100x1", "trainer.total_training_steps=500"]
    (error,) = errors(cli, *asked)
    assert "7473 // 64 = 116" in error
    assert "trainer.total_epochs=5" in error
    assert errors(cli, *asked, "trainer.total_epochs=5") == []


def test_the_command_holds_what_the_runs_folder_needs(cli, repository):
    Path("tools.yaml").touch()
    key = "actor_rollout_ref.rollout.multi_turn.tool_config_path"
    plan = cli(*CPU, f"{key}=tools.yaml", "trainer.resume_mode=disable", "--dry-run", "--json").json
    assert {f"{key}={repository}/tools.yaml", "trainer.resume_mode=auto"} <= set(plan["command"])


def test_a_section_cannot_be_null(cli):
    assert len(errors(cli, "check", *CPU, "actor_rollout_ref.actor.optim=null")) == 1


def test_data_that_a_setting_names_is_an_input(cli, repository):
    Path("rows.csv").write_text("prompt,answer\na,b\nc,d\n")
    tiny.write_recipe(repository, "verl", {"data.train_files": "rows.csv"})
    git.commit(repository)
    assert cli("affected", "rows.csv", "--json").json["recipes"] == ["tiny@v1"]


def test_a_bare_fit_is_spelt_for_hydra(cli):
    bare = ["--framework", "verl", "--hardware", "l4x1", "--model", "Qwen/Qwen2.5-0.5B-Instruct"]
    bare += ["critic.model.path=Qwen/Qwen2.5-0.5B-Instruct", "actor_rollout_ref.rollout.name=vllm"]
    bare += ["data.train_batch_size=256", "data.max_prompt_length=1024", "actor_rollout_ref.rollout.n=4"]
    bare += ["++critic.ppo_infer_max_token_len_per_gpu=4096"]
    fitted = cli("fit", *bare, "--json").json["overrides"]
    assert any(each.startswith("++critic.") for each in fitted)
    assert "Hydra" not in cli("check", *bare, *fitted).text
