"""A trained actor is saved, loaded into a new engine and exported, and each must equal it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rl_trainer.doctor import Check, judged
from rl_trainer.export import Request
from rl_trainer.verl import export
from rl_trainer.verl.doctor import numerics
from rl_trainer.verl.doctor.small import ACTOR, SmallJob, adapter_of, local, weights_of

NAME = "checkpoint"
FIX = (
    f"See that {ACTOR}.checkpoint.save_contents and load_contents both hold `model`, and that the temporary "
    "folder has room (TMPDIR moves it). If both are so, do not rely on this job's checkpoints: try "
    f"{ACTOR}.strategy=fsdp2 in a shipped image."
)
RATE = 1e-2
"""One step then moves a weight by more than bfloat16 rounds away."""


def check(job: SmallJob) -> Check:
    settings = {f"{ACTOR}.optim.lr": RATE, f"{ACTOR}.optim.lr_warmup_steps_ratio": 0.0}
    with tempfile.TemporaryDirectory() as name:
        saved, exported = Path(name, "global_step_1"), Path(name, "exported")
        worker, fresh = job.actor(settings), job.actor(settings)
        untrained = weights_of(worker.engine)
        _train(worker, job)
        trained, moments = weights_of(worker.engine), _moments(worker.engine)
        worker.save_checkpoint(str(saved / "actor"), global_step=1)
        fresh.load_checkpoint(str(saved / "actor"))
        loaded, loaded_moments = weights_of(fresh.engine), _moments(fresh.engine)
        export.export(Request(checkpoint=saved, base=job.folder, output=exported, hparams={}, merge=True))
        result = AutoModelForCausalLM.from_pretrained(exported, dtype=torch.float32).state_dict()
        adapter = adapter_of(worker.engine)
        plain = job.plain(trained, adapter)
        expected = (plain.merge_and_unload() if adapter else plain).state_dict()
        wrong = {
            "the loaded weights": _differing(loaded, trained),
            "the exported weights": _differing(result, expected),
        }
    if fresh.engine.checkpoint_manager.should_load_optimizer:
        wrong["the optimizer's state"] = _differing(loaded_moments, moments)

    if not _differing(trained, untrained):
        return judged(
            NAME, False, "A training step changed no weight.", "Mend the other failed checks first."
        )
    faults = [f"{len(names)} tensors of {what} differ" for what, names in wrong.items() if names]
    figure = "; ".join(faults) or f"These are as trained, to the bit: {', '.join(wrong)}"
    return judged(NAME, not faults, f"{figure}.", FIX)


def _train(worker: Any, job: SmallJob) -> None:
    def loss(model_output: Mapping[str, Tensor], **_: Any) -> tuple[Tensor, dict[str, Any]]:
        return -numerics.of_responses(model_output).mean(), {}

    batch = numerics.one_micro_batch(worker, numerics.sequences(job), entropy=False)
    with worker.engine.train_mode():
        worker.engine.train_batch(batch, loss)


def _moments(engine: Any) -> dict[str, Tensor]:
    with engine.train_mode():
        return {
            f"{index}.{name}": local(value).to("cpu", copy=True)
            for index, state in engine.optimizer.state_dict()["state"].items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }


def _differing(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    """Return the names whose tensors are missing or unequal, to the bit."""
    return [name for name, value in expected.items() if name not in found or not value.equal(found[name])]
