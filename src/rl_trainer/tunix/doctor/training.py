"""`python -m rl_trainer.tunix.doctor.training REQUEST.json RESULT.jsonl`: a small model in training."""

import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.common.datatypes import Mode
from tunix.rl import common
from tunix.sft.checkpoint_manager import CheckpointManager

from rl_trainer import paths
from rl_trainer.doctor import Check, attempted, judged, sample, stages
from rl_trainer.export import Request
from rl_trainer.tunix import Hparams, data, export, models, schema
from rl_trainer.tunix.__main__ import parse
from rl_trainer.tunix.learner import build_learner, rollout_configs
from rl_trainer.tunix.tokenizer import PAD_ID, load_tokenizer

_TOLERANCE = 0.05
"""Of a log-prob, and of a gradient's length. A TPU multiplies in bfloat16, whatever the arrays' type."""
_CPU_TOLERANCE = 1e-3


class Trial:
    """A learner, as training builds it."""

    def __init__(self, hparams: Hparams) -> None:
        self.hparams, self.base = hparams, paths.plain(Path(sample.MODEL))
        self.tokenizer = load_tokenizer(self.base, hparams)
        self.examples = data.read_examples(Path(sample.ROWS), self.tokenizer, hparams)
        self.mesh = models.build_mesh(hparams, jax.devices())
        self.reference = models.load_model(self.base, hparams, self.mesh)
        actor = models.build_actor(self.reference, hparams, self.mesh)
        self.learner = build_learner(actor, self.reference, self.tokenizer, _rewards, hparams, self.mesh)
        self.trainer = self.learner.rl_engine.actor_trainer
        is_exact = jax.default_backend() == "cpu" and hparams["model_config"]["dtype"] == "float32"
        self.tolerance = _CPU_TOLERANCE if is_exact else _TOLERANCE

    def log_probs(self, model: Any, prompts: Any, responses: Any, chunk_size: int = 0) -> Any:
        with self.mesh:
            return common.compute_per_token_logps(
                *nnx.split(model),
                prompts,
                responses,
                pad_id=PAD_ID,
                eos_id=self.tokenizer.eos_id(),
                stop_gradient=False,
                chunk_size=chunk_size,
            )

    def random_tokens(self) -> tuple[Any, Any]:
        """Return random prompts and responses, of the shape that the learner samples."""
        rollout = self.hparams["rollout_config"]
        rows = self.hparams["batch_size"] * self.hparams["grpo_config"]["num_generations"]
        draw = functools.partial(np.random.default_rng(0).integers, 4, len(self.tokenizer.hf), dtype=np.int32)
        return draw((rows, rollout["max_prompt_length"])), draw((rows, rollout["max_tokens_to_generate"]))


def _rewards(completions: Sequence[str], **_: Any) -> list[float]:
    return [sample.compute_score(text) for text in completions]


def chunked_log_probs(trial: Trial) -> Check:
    graph, weights, rest = nnx.split(trial.reference, nnx.Param, ...)
    prompts, responses = trial.random_tokens()

    def total(weights: Any, chunk_size: int) -> tuple[Any, Any]:
        log_probs = trial.log_probs(nnx.merge(graph, weights, rest), prompts, responses, chunk_size)
        return log_probs.sum(), log_probs

    def flat(tree: Any) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(tree)])

    chunk_size = responses.shape[1] // 2 - 1  # The last chunk is a short one.
    plain, chunked = (jax.grad(total, has_aux=True)(weights, size) for size in (0, chunk_size))
    gradients = float(np.linalg.norm(flat(chunked[0]) - flat(plain[0])) / np.linalg.norm(flat(plain[0])))
    values = float(np.abs(flat(chunked[1]) - flat(plain[1])).mean())
    return judged(
        "chunked log-probs",
        values <= trial.tolerance and gradients <= trial.tolerance,
        f"Log-probs differ from the plain form's by {values:.1g}, "
        f"and gradients by {gradients:.1g} of their length.",
        "Set rl_training_config.compute_logps_chunk_size=0.",
    )


def weight_sync(kind: str, trial: Trial) -> Check:
    hparams, rollout = trial.hparams, trial.learner.rl_engine.rollout
    trial.learner.train(data.batches(trial.examples, hparams, 0))

    rows, length = trial.random_tokens()[1].shape
    settings = dataclasses.replace(
        rollout_configs(hparams, trial.tokenizer)[Mode.TRAIN], return_logprobs=True
    )
    with trial.mesh:
        output = rollout.generate([example.prompt for example in trial.examples[:rows]], settings)
    responses = np.stack(
        [np.pad(row, (0, length - len(row)), constant_values=PAD_ID) for row in output.tokens]
    )
    sampled = np.concatenate(
        [row[: len(tokens)] for row, tokens in zip(output.logprobs, output.tokens, strict=True)]
    )
    prompts, is_token = output.left_padded_prompt_tokens, responses != PAD_ID
    trained, untrained = (
        np.asarray(trial.log_probs(model, prompts, responses), np.float32)[is_token]
        for model in (trial.trainer.model, trial.reference)
    )
    return sample.judge_sync(kind, [_kl_estimate(sampled, trained)], _kl_estimate(trained, untrained))


def _kl_estimate(log_probs: np.ndarray, others: np.ndarray) -> float:
    """Return Schulman's k3 estimate of the KL, as verl reports it."""
    ratio = others - log_probs
    return float(np.minimum(np.expm1(ratio) - ratio, 10).mean())


def checkpoint(trial: Trial) -> Check:
    model, optimizer = trial.trainer.model, trial.trainer.optimizer
    is_lora = trial.hparams["model_config"]["lora_config"] is not None
    parts = [(model, nnx.LoRAParam if is_lora else nnx.Param), (optimizer, nnx.optimizer.OptState)]

    def copy_of_state() -> Any:
        return jax.tree.map(np.array, [nnx.state(*part) for part in parts])

    saved = copy_of_state()
    tokens = trial.random_tokens()
    expected = trial.log_probs(model, *tokens)
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=".") as name:
        folder = paths.plain(Path(name))
        manager = CheckpointManager(str(folder / "checkpoints"))
        manager.save(1, model, optimizer, save_only_lora_params=is_lora, force=True)
        manager.close()
        for module, kind in parts:
            nnx.update(module, jax.tree.map(jnp.zeros_like, nnx.state(module, kind)))
        manager = CheckpointManager(str(folder / "checkpoints"))
        manager.maybe_restore(model, optimizer, restore_only_lora_params=is_lora)
        manager.close()
        is_whole = jax.tree.all(jax.tree.map(np.array_equal, saved, copy_of_state()))

        (output := folder / "export").mkdir()
        step = folder / "checkpoints/1"
        export.export(
            Request(checkpoint=step, base=trial.base, output=output, hparams=trial.hparams, merge=True)
        )
        exported = trial.log_probs(models.load_model(output, trial.hparams, trial.mesh), *tokens)
    difference = float(np.abs(np.asarray(exported, np.float32) - np.asarray(expected, np.float32)).mean())
    loaded = "load as they were saved" if is_whole else "do not load as they were saved"
    return judged(
        "checkpoint",
        is_whole and difference <= trial.tolerance,
        f"Weights and optimizer {loaded}, and the export's log-probs differ by {difference:.1g}.",
        "A resumed or exported model would not be the trained one. Try another disk or image.",
    )


def write_model(request: Mapping[str, Any], hparams: Hparams) -> None:
    sample.write_inputs(request["model"], request["rows"])
    folder, draw = Path(sample.MODEL), np.random.default_rng(0)
    graph, state = nnx.split(nnx.eval_shape(lambda: models.random_model(folder, hparams)))
    # Gemma's norms add 1 to a scale.
    unit = 0.0 if request["model"]["model_type"].startswith("gemma") else 1.0
    for path, weight in nnx.to_flat_state(state):
        value = draw.normal(0, request["model"]["hidden_size"] ** -0.5, weight.shape)
        if "norm" in str(path[-2]):
            value = np.full(weight.shape, unit)
        if path[0] == "final_norm":
            value[::2] -= 2  # Every other scale becomes -1, or a tied head would only repeat its input.
        weight.set_value(value.astype(np.float32))
    where = Request(checkpoint=folder, base=folder, output=folder, hparams=hparams, dtype="bfloat16")
    export.write(nnx.merge(graph, state), None, where)


def examine(request: Mapping[str, Any]) -> Iterator[Check]:
    hparams = {
        kind: schema.with_defaults(parse(command[3:])) for kind, command in request["commands"].items()
    }
    write_model(request, hparams["weights"])
    trials = {kind: Trial(each) for kind, each in hparams.items()}
    own = trials[request["own_kind"]]
    yield attempted("chunked log-probs", chunked_log_probs, own)
    for kind, name in sample.SYNCS.items():
        yield attempted(name, weight_sync, kind, trials[kind])
    yield attempted("checkpoint", checkpoint, own)


if __name__ == "__main__":
    stages.serve(examine)
