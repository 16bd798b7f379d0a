from pathlib import Path

import pytest

from rl_recipes.tools import trial
from support import stand_in, tiny

SIGNATURE = "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n    "


@pytest.fixture
def try_task(cli, repository, monkeypatch):
    monkeypatch.setenv("RECIPE_CACHE", str(repository / "cache"))
    Path("my.csv").write_text("question,answer,weight\n" + "".join(f"say {n},{n},{n}\n" for n in range(20)))

    def call(body, *arguments, before=""):
        task = f"{before}{SIGNATURE}{body}\n"
        tiny.write_recipe(repository, "verl", stand_in.HPARAMS, task=task, data={"path": "../../../my.csv"})
        return cli("try", "tiny", *arguments)

    return call


def test_it_shows_templated_prompts_their_lengths_and_rewards(try_task):
    body = "print('chatter'); score = bonus * (solution_str == ground_truth)\n"
    body += "    return {'score': score, 'w': extra_info['weight']}"
    bonus = "+reward.custom_reward_function.reward_kwargs.bonus=3"
    tried = try_task(body, bonus, "--rows", "2", "--response", "9", "--json").json
    assert tried["prompt_lengths"] == {"shortest": 6, "median": 6, "longest": 7, "limit": 16}
    first, second = tried["samples"]
    assert (first["prompt"], first["length"], first["origin"]) == ("say 0:", 6, "my.csv:2")
    assert [score["reward"] for score in first["scores"][:3]] == [0, 3, 0]
    assert second["scores"][0] == {"response": "9", "reward": 3, "details": {"w": "9"}}
    assert tried["problems"] == []


def test_an_async_reward_is_awaited(try_task):
    result = try_task("return len(solution_str)", "--rows", "1", before="async ")
    assert (result.status, "14      'I do not know.'" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (
            "return float(solution_str[0] == '1')",
            2,
            "recipes/tiny/v1/task.py:2  reward\n  Scoring '' for my.csv:2",
        ),
        ("return float('nan')", 2, "not a finite number"),
        ("return {'accuracy': 1}", 2, "under 'score'"),
        ("import os; os._exit(3)", 2, "ended with 3"),
        ("return 0.5", 0, "Every response above scores 0.5"),
        ("import verl", 0, "recipe prepare"),
    ],
)
def test_a_faulty_reward_is_reported(try_task, body, status, words):
    result = try_task(body)
    assert (result.status, words in result.text, "Traceback" in result.text) == (status, True, False)


def test_a_reward_that_hangs_is_stopped(try_task, monkeypatch):
    monkeypatch.setattr(trial, "TIMEOUT_S", 0.5)
    assert "has not returned" in try_task("import time; time.sleep(600)").err


def test_a_reward_that_needs_the_trainers_packages_runs_in_its_environment(cli, repository, monkeypatch):
    task = stand_in.install(repository, monkeypatch) / "task.py"
    task.write_text(f"{tiny.TASK}\n{SIGNATURE}import verl.trainer; return len(solution_str)\n")
    assert cli("try", "tiny", "--json").json["samples"][0]["scores"][0]["reward"] == len("digits")
