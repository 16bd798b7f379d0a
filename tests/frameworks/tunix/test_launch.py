import json

import pytest

from rl_recipes.base.settings import Settings
from rl_recipes.jobs import fingerprint, selection
from rl_recipes.jobs.selection import Selection
from rl_recipes.runs import plan
from rl_trainer.checkpoints import CheckpointFolder

NAME = "tunix-gsm8k-grpo"


def plan_of(target, *overrides, **flags):
    return plan.make(selection.resolve(Selection(NAME, target, overrides=overrides, **flags)))


def test_the_command_carries_every_setting_but_the_model():
    made = plan_of("v5e-8", "reward_kwargs.note='a=b \"c\"'", "rollout_config.eos_tokens=[1,106]")
    assert made.command[:3] == ["python", "-m", "rl_trainer.tunix"]
    pairs = (argument.split("=", 1) for argument in made.command[3:])
    del made.hparams["model_config"]["model_id"]
    assert Settings({key: json.loads(text) for key, text in pairs}).nested() == made.hparams
    assert made.hparams["mesh"] == {"fsdp": 8, "tp": 1}


def test_a_cpu_has_as_many_devices_as_the_mesh():
    made = plan_of("cpu", "mesh.fsdp=2", "mesh.tp=3")
    assert (made.environment["JAX_PLATFORMS"], made.environment["JAX_NUM_CPU_DEVICES"]) == ("cpu", "6")
    assert made.hparams["model_config"]["dtype"] == "float32"
    assert made.secrets == []


@pytest.mark.parametrize(
    ("hardware", "kind", "grid"),
    [("v5e-1", "v5litepod-1", "1,1,1"), ("v6e-8", "v6e-8", "2,4,1"), ("v5p-8", "v5p-8", "2,2,1")],
)
def test_a_tpu_is_described_instead_of_looked_up(hardware, kind, grid):
    made = plan_of(None, hardware=hardware)
    names = ["JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE", "TPU_CHIPS_PER_HOST_BOUNDS"]
    assert [made.environment[name] for name in names] == ["tpu", "1", kind, grid]
    assert made.secrets == ["HF_TOKEN"]


def test_a_tokenizer_folder_is_made_absolute_and_only_a_hub_id_opens_the_hub(repository):
    (repository / "words").mkdir()
    local = plan_of("cpu", "tokenizer_config.tokenizer_path=words")
    assert f'tokenizer_config.tokenizer_path="{repository / "words"}"' in local.command
    assert local.environment["HF_HUB_OFFLINE"] == "1"
    assert plan_of("cpu", "tokenizer_config.tokenizer_path=owner/words").environment["HF_HUB_OFFLINE"] == "0"


def test_an_unfinished_checkpoint_is_not_the_latest(tmp_path):
    assert CheckpointFolder.of("tunix", tmp_path).latest() is None
    for name in ("9", "10", "11.orbax-checkpoint-tmp"):
        (weights := tmp_path / "checkpoints/actor" / name / "model_params").mkdir(parents=True)
        (weights / "_METADATA").write_text("{}")
    assert CheckpointFolder.of("tunix", tmp_path).latest().name == "10"


def test_both_frameworks_fingerprint_one_task():
    jobs = [selection.resolve(Selection(name, "cpu")) for name in (NAME, "verl-gsm8k-ppo")]
    assert jobs[0].recipe.task_files == jobs[1].recipe.task_files
    assert fingerprint.parts(jobs[0])["task"] == fingerprint.parts(jobs[1])["task"] != {}


def test_gemma_without_a_token_is_refused_before_anything_starts(cli, repository, monkeypatch):
    monkeypatch.setattr("rl_recipes.inputs.hub.has_token", lambda: False)
    monkeypatch.setattr("rl_recipes.inputs.hub.cached", lambda *_: None)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    result = cli(NAME, "--target", "v5e-8")
    assert result.status == 2
    assert "HF_TOKEN" in result.text
    assert list(repository.iterdir()) == []
