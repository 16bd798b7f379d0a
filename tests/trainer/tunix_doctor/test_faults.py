"""Each of the doctor's checks of Tunix fails on a fault. DOCTOR_REQUEST is a request for two devices."""

import json
import os

import jax
import pytest
from flax import nnx
from tunix.rl import common
from tunix.sft.checkpoint_manager import CheckpointManager

from rl_trainer.tunix import export, learner, schema
from rl_trainer.tunix.__main__ import parse
from rl_trainer.tunix.doctor import devices, training
from rl_trainer.tunix.workers import Rollout

REQUEST = json.loads(os.environ["DOCTOR_REQUEST"])
HPARAMS = {kind: schema.with_defaults(parse(command[3:])) for kind, command in REQUEST["commands"].items()}


@pytest.fixture(scope="module", autouse=True)
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("run"))
        training.write_model(REQUEST, HPARAMS["weights"])
        yield


@pytest.fixture(scope="module")
def trained(model):
    trial = training.Trial(HPARAMS["lora"])
    assert training.weight_sync("lora", trial).state == "passed"
    return trial


@pytest.mark.parametrize("kind", HPARAMS)
def test_a_rollout_whose_own_weights_are_never_synced(kind, monkeypatch):
    def with_a_copy(actor, *rest):
        graph, state = nnx.split(actor)
        return Rollout(nnx.merge(graph, jax.tree.map(jax.numpy.copy, state)), *rest)

    monkeypatch.setattr(learner, "Rollout", with_a_copy)
    trial = training.Trial(HPARAMS[kind])
    trial.learner.should_sync_weights = False
    check = training.weight_sync(kind, trial)
    assert check.state == "failed"
    assert "other weights" in check.fix


def test_chunks_that_lose_their_gradient(trained, monkeypatch):
    chunked = common.compute_chunked_logps
    monkeypatch.setattr(
        common, "compute_chunked_logps", lambda *a, **k: jax.lax.stop_gradient(chunked(*a, **k))
    )
    assert training.chunked_log_probs(trained).state == "failed"


def test_an_export_without_its_adapters(trained, monkeypatch):
    assert training.checkpoint(trained).state == "passed"
    monkeypatch.setattr(export, "_adapters", lambda actor: {})
    assert training.checkpoint(trained).state == "failed"


def test_a_load_without_the_optimizer(trained, monkeypatch):
    restore = CheckpointManager.maybe_restore
    monkeypatch.setattr(
        CheckpointManager, "maybe_restore", lambda self, model, *_, **k: restore(self, model, **k)
    )
    assert "do not load" in training.checkpoint(trained).figure


def test_an_all_reduce_that_leaves_a_device_out(monkeypatch):
    assert devices.all_reduce("cpu").state == "passed"
    monkeypatch.setattr(jax.lax, "psum", jax.lax.pmax)
    assert devices.all_reduce("cpu").state == "failed"


def test_a_processor_is_far_below_a_tpus_rating():
    rated = {"tflops": 197, "gb_per_s": 8200}
    assert devices.matrix_speed("cpu", rated).state == devices.memory_speed("cpu", rated).state == "failed"
