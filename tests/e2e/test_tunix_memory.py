"""The exact TPU method and the gate, with the real compiler, on a two-layer model."""

import json
import shutil
from pathlib import Path

import pytest

from support import ROOT, real, tiny

pytestmark = pytest.mark.full  # They need libtpu, which not every package mirror serves.

TRAINING = "rl_training_config"
HPARAMS = {
    "model_config": {
        "remat_config": "DECODER",
        "lora_config": {"rank": 8, "alpha": 8, "module_path": ".*q_proj"},
    },
    "batch_size": 4,
    "grpo_config": {"num_generations": 4, "beta": 0.04},
    "rollout_config": {"max_prompt_length": 128, "max_tokens_to_generate": 896},
    TRAINING: {
        "train_micro_batch_size": 2,
        "rollout_micro_batch_size": 4,
        "compute_logps_micro_batch_size": 2,
        "compute_logps_chunk_size": 32,
    },
}
# Wide enough that the buffers lie in HBM. The compiler keeps small ones in the chip's own 128 MiB.
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 16384,
    "max_position_embeddings": 4096,
}
TARGET = ["tiny", "--target", "v5e-1"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A user's repository with an accepted baseline."""
    real.python_of("tunix-tpu")
    folder = tmp_path_factory.mktemp("repository")
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(MODEL))
    tiny.write_recipe(
        folder, "tunix", HPARAMS, targets={"v5e-1": {"hardware": "v5e-1", "image": "tunix-tpu@v1"}}
    )
    real.recipe("bench", "--memory", "--accept", cwd=folder)
    return folder


def gate(repository, *overrides, status, env=None):
    done = real.recipe("bench", "--memory", *TARGET, *overrides, cwd=repository, status=status, env=env)
    return " ".join((done.stdout + done.stderr).split())


def exact(repository, *overrides):
    return json.loads(real.recipe("memory", *TARGET, *overrides, "--exact", "--json", cwd=repository).stdout)


def with_edit(folder, file, old, new):
    """Variables that make the runner use a copy of the trainer side in which `file` is edited."""
    shutil.copytree(ROOT / "src/rl_trainer", folder / "rl_trainer")
    path = folder / "rl_trainer/tunix" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return {"PYTHONPATH": str(folder)}


def test_resident_buffers_match_the_estimate(repository):
    compiled = exact(repository)
    estimated = json.loads(real.recipe("memory", *TARGET, "--json", cwd=repository).stdout)
    assert (compiled["method"], compiled["fits"]) == ("compiled", True)
    assert list(compiled["phases"]) == ["rollout", "log-probs", "actor update"]
    for part in ("weights_gib", "optimizer_gib", "kv_cache_gib"):
        assert compiled["phases"]["rollout"][part] == pytest.approx(
            estimated["phases"]["rollout"][part], 0.01, 2e-4
        )


def test_gate_passes_a_changed_learning_rate(repository):
    gate(repository, f"{TRAINING}.actor_optimizer_config.learning_rate=1e-4", status=0)


@pytest.mark.parametrize(
    ("override", "phase"),
    [
        (f"{TRAINING}.train_micro_batch_size=4", "actor update"),
        ("model_config.remat_config=NONE", "actor update"),
        ("rollout_config.max_tokens_to_generate=1024", "rollout"),
        ("model_config.lora_config=null", "actor update"),
    ],
)
def test_gate_catches_a_setting(repository, override, phase):
    assert f"The {phase} phase grew" in gate(repository, override, status=1)


def test_gate_catches_code_that_keeps_float32_logits(repository, tmp_path):
    env = with_edit(tmp_path, "workers.py", "chunk_size=self.chunk_size", "chunk_size=0")
    report = gate(repository, status=1, env=env)
    assert "The log-probs phase grew" in report
    assert "The actor update phase grew" not in report


def test_moved_code_is_lowered_but_not_compiled_again(repository, tmp_path):
    """With an empty cache, so the plans can only come from the baseline."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/envs").symlink_to(real.python_of("tunix-tpu").parents[2])
    env = with_edit(tmp_path / "code", "workers.py", "\nimport jax\n", "\n\n\nimport jax\n")
    gate(repository, status=0, env=env | {"RECIPE_CACHE": str(tmp_path / "cache")})
    assert list((tmp_path / "cache/memory").glob("*.json"))
    assert not (tmp_path / "cache/tpu-plans").exists()


def test_gate_fails_over_the_limit(repository):
    sizes = ["batch_size=512", f"{TRAINING}.rollout_micro_batch_size=512"]
    assert "The rollout phase needs" in gate(repository, *sizes, status=1)


def test_probe_inside():
    real.pytest_inside("tunix-tpu", Path("tests/trainer/tunix_memory"))
