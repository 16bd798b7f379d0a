"""A job's settings on one device, with a small random model of its architecture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from rl_trainer.verl.memory import step
from rl_trainer.verl.memory.trace import write_model_config

ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "ref", "rollout"))
ENGINES = (f"{ACTOR}.fsdp_config", f"{REF}.fsdp_config", "critic.fsdp")

ONE_DEVICE = {
    **{f"{section}.ulysses_sequence_parallel_size": 1 for section in (ACTOR, REF, "critic", *ENGINES)},
    **{f"{engine}.fsdp_size": -1 for engine in ENGINES},
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
}
NO_REFERENCE = {"algorithm.use_kl_in_reward": False, f"{ACTOR}.use_kl_loss": False}
ACTOR_ALONE = {**NO_REFERENCE, "critic.enable": False}

GAIN = 1.2
"""Weights have a deviation of this over the root of the hidden size, so that attention scores and logits
spread over a few units. At transformers' own scale, both are nearly uniform and hide most faults."""
WINDOW = 48
"""A sliding window is cut to this, which the checks' sequences exceed."""


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"++{key}={value}" for key, value in settings.items()]


@dataclass(frozen=True)
class SmallJob:
    model: Mapping[str, Any]
    """The fields of a transformers config."""
    overrides: Sequence[str]
    folder: Path
    """Where the model is saved."""

    @classmethod
    def create(cls, model: Mapping[str, Any], overrides: Sequence[str], folder: Path) -> "SmallJob":
        fields = {**model, "initializer_range": GAIN / math.sqrt(model["hidden_size"])}
        if fields.get("sliding_window"):
            fields["sliding_window"] = min(fields["sliding_window"], WINDOW)
        torch.manual_seed(0)
        config = write_model_config(fields, str(folder))
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)  # As on the hub.
        return cls(fields, [*overrides, *as_overrides(ONE_DEVICE)], folder)

    def config(self, settings: Mapping[str, Any]) -> Any:
        return step.load_config([*self.overrides, *as_overrides(settings)], str(self.folder))

    def actor(self, settings: Mapping[str, Any]) -> Any:
        """Start verl's training worker for the actor, and return it."""
        return step.Workers.start(self.config({**ACTOR_ALONE, **settings})).policy.actor

    def plain(self, weights: Mapping[str, Tensor], adapter: Any) -> Any:
        """Return transformers' own model with `weights`, on the CPU, in float32 with eager attention."""
        model = AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=torch.float32, attn_implementation="eager"
        )
        if adapter:
            model = get_peft_model(model, adapter)
        model.load_state_dict(weights)
        return model.eval()


def adapter_of(engine: Any) -> Any:
    """Return the engine's LoRA settings, or None."""
    return getattr(engine.module, "peft_config", {}).get("default")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, which with one rank is the whole."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def weights_of(engine: Any) -> dict[str, Tensor]:
    """Return copies of the engine's weights on the CPU, under transformers' names."""
    with engine.eval_mode():
        state = engine.module.state_dict()
        return {name: local(value).to("cpu", copy=True) for name, value in state.items()}
