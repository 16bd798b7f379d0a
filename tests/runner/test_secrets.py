"""No secret's value is stored or shown. tests/e2e has W&B, Hydra and Docker."""

import json
from pathlib import Path

import pytest

from rl_recipes.base import leaks
from rl_trainer import masking
from support import stand_in, tiny

CANARY = "canary-9d41c7be20"
KWARGS = "reward.custom_reward_function.reward_kwargs"


@pytest.fixture
def recipe(repository, monkeypatch):
    return stand_in.install(repository, monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "OPENAI_KEY",
        "ANTHROPIC_APIKEY",
        "HF_TOKEN",
        "GITHUB_PAT",
        "PGPASSWORD",
        "DB_PASS",
        "judge_api_key",
        "KEY2",
    ],
)
def test_names_that_people_give_secrets_are_masked(monkeypatch, name):
    monkeypatch.setenv(name, CANARY)
    assert masking.masked({"a": [f"with {CANARY}.", 1]}) == {"a": [f"with <{name}>.", 1]}


def test_a_password_in_a_url_is_masked_and_ordinary_variables_are_not(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{CANARY}@db/x")
    for name in ("PWD", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "KEYBOARD"):
        monkeypatch.setenv(name, "ordinary-value")
    assert masking.masked(f"{CANARY} ordinary-value") == "<DATABASE_URL> ordinary-value"


@pytest.mark.parametrize(
    ("key", "value", "is_secret"),
    [
        ("a.api_key", "abc", True),
        ("a.headers.Authorization", "Basic abc", True),
        ("a.judge_key", CANARY, True),
        ("a.judges", [{"name": "x", "apiKey": "abc"}], True),
        ("a.anything", "sk-" + "a1" * 12, True),
        ("a.url", "https://me:abc@judge/v1", True),
        ("a.url", "https://judge/v1?api_key=12345678", True),
        ("a.api_key", "${oc.env:JUDGE_KEY}", False),
        ("a.api_key", "${oc.env:JUDGE_KEY,abc}", True),
        ("a.api_key", "${oc.env:JUDGE_KEY,YWJj==}", True),
        ("a.password", 84920175, True),
        ("a.judge_key", "/9j3Kd8sL2mQ7xP0aZ5v", True),
        ("a.headers", "X-Api-Key: 12345678", True),
        ("a.answer_token", "Final Answer:", False),
        ("a.metric_key", "val-core/acc/mean@1", False),
        ("a.secret_word", "apple", False),
        ("a.prompt", "Explain Bearer authentication", False),
        ("a.api_key", "EMPTY", False),
        ("a.api_key_env", "JUDGE_KEY", False),
        ("data.prompt_key", "formatted_prompt_v2", False),
        ("a.teacher.key", "openai/gsm8k", False),
        ("a.eos_token", "<|endoftext|>", False),
        ("a.max_token_len", 4096, False),
        ("environment.secrets", ["GEMINI_API_KEY"], False),
    ],
)
def test_which_settings_are_secrets(key, value, is_secret):
    assert leaks.is_secret(key, value) == is_secret


@pytest.mark.parametrize(
    "command",
    [["tiny"], ["tiny", "--dry-run", "--force"], ["try", "tiny"], ["new", "mine", "--from", "tiny"]],
)
@pytest.mark.parametrize("name", ["api_key", "judge"])
def test_a_secret_in_a_setting_is_refused_unseen_with_the_way_by_name(
    cli, recipe, repository, monkeypatch, command, name
):
    monkeypatch.setenv("OPENAI_KEY", CANARY)  # So the shell has put it into `judge`.
    result = cli(*command, f"+{KWARGS}.{name}={CANARY}", "--json")
    assert (result.status, "`secrets` in recipe.yaml" in result.err, CANARY in result.text) == (
        2,
        True,
        False,
    )
    assert not Path("runs").exists() and not Path("recipes/mine").exists()


def test_a_secret_that_a_released_run_stored_is_not_in_its_report(cli, recipe):
    assert cli("tiny", "--output", "run").status == 0
    record = json.loads(Path("run/run.json").read_text())
    record["plan"]["hparams"]["api_key"] = CANARY
    Path("run/run.json").write_text(json.dumps(record))
    assert cli("report", "run").status == 0
    assert CANARY not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    "body",
    [
        "def compute_score(api_key, **_):\n    print(api_key)\n    return {'score': 1, 'key': api_key}",
        "def compute_score(api_key, **_):\n    raise PermissionError(f'bad key {api_key}')",
        "import os\nprint(os.environ['JUDGE'])\nraise KeyError(os.environ['JUDGE'])",
    ],
)
def test_try_masks_what_a_task_prints_returns_and_raises(cli, recipe, monkeypatch, body):
    monkeypatch.setenv("JUDGE", CANARY)
    (recipe / "task.py").write_text(f"{tiny.TASK}\n{body}\n")
    result = cli("try", "tiny", f"+{KWARGS}.api_key=${{oc.env:JUDGE}}", "--json")
    assert "<JUDGE>" in result.out and CANARY not in result.text


def test_a_secret_is_in_no_series_and_rays_logs_end_with_the_run(cli, recipe, monkeypatch):
    monkeypatch.setenv("OPENAI_KEY", CANARY)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    said = "metrics.log_samples(step, [1], lambda _: ('', os.environ['OPENAI_KEY']))"
    monkeypatch.setenv("STAND_IN", f"{said}; Path('ray').write_text(os.environ['RAY_TMPDIR'])")
    plan = cli("tiny", "--output", "run", "--json").json["plan"]
    assert "<OPENAI_KEY>" in Path("run/samples.jsonl").read_text()
    assert not Path(Path("run/ray").read_text()).exists()
    assert plan["environment"]["WANDB_CONSOLE"] == "off"
