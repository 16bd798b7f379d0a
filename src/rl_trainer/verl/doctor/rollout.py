"""Whether the rollout engine follows the trainer: verl itself trains a small random model for a few steps.

verl records how far the engine's log-probs of each response lie from the trainer's. `python -m
rl_trainer.verl.doctor.rollout` draws the model's weights.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_trainer import metrics
from rl_trainer.doctor import READ_THE_LOG, Check, sample, skipped, stages
from rl_trainer.doctor.quick import Needs
from rl_trainer.verl.doctor.nodes import on_every_node
from rl_trainer.verl.nodes import RUN_AS_DRIVER

_MISMATCH, _MOVED = "rollout_corr/k3_kl", "actor/kl_loss"


def checks(needs: Needs, request: Mapping[str, Any]) -> Iterator[Check]:
    if reason := request["unsupported"]:
        yield from (skipped(name, reason) for name in sample.SYNCS.values())
        return
    errors = on_every_node(needs, _write_inputs, request["model"], request["rows"])
    for kind, name in sample.SYNCS.items():
        if error := next(filter(None, errors), None) or _train(needs, request["commands"][kind]):
            yield Check(name, "failed", error, READ_THE_LOG)
            continue
        # verl's trainer, which writes the metrics, may have landed on any node.
        steps = [line["native"] for lines in on_every_node(needs, _steps) for line in lines]
        moved = min(float(step[_MOVED]) for step in steps[1:])
        yield sample.judge_sync(kind, [float(step[_MISMATCH]) for step in steps], moved)


def _write_inputs(fields: Mapping[str, Any], rows: int) -> str | None:
    sample.write_inputs(fields, rows)
    return stages.failure_of([sys.executable, "-m", __spec__.name])


def _train(needs: Needs, command: Sequence[str]) -> str | None:
    on_every_node(needs, metrics.rewind, -1)
    start = ["-m"] if needs.nodes == 1 else RUN_AS_DRIVER
    return stages.failure_of([sys.executable, *start, *command[2:]])


def _steps() -> list[dict[str, Any]]:
    return list(metrics.read(Path(metrics.METRICS)))


def _write_weights() -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)  # Every node draws the same.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sample.MODEL))
    # Every other scale becomes -1, or a tied head would only repeat the token that it was given.
    model.get_decoder().norm.weight.data[::2] -= 2
    model.bfloat16().save_pretrained(sample.MODEL)


if __name__ == "__main__":
    _write_weights()
