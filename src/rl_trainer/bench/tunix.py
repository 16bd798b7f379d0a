"""Tunix's sampler, built and called as in training: with the adapters, on the mesh, in micro-batches."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tunix.common.datatypes import Mode

from rl_trainer.bench import MODEL, BaseEngine, Batch
from rl_trainer.tunix import models, schema, train
from rl_trainer.tunix.learner import build_learner
from rl_trainer.tunix.tokenizer import load_tokenizer

_NO_TOKEN = 2**30


class Engine(BaseEngine):
    def __init__(self, batch: Batch, options: dict[str, Any]) -> None:
        jax.config.update("jax_compilation_cache_dir", str(Path(os.environ["RECIPE_CACHE"], "jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hparams = schema.with_defaults(options["hparams"])
        hparams["rollout_config"]["eos_tokens"] = [_NO_TOKEN]
        tokenizer = load_tokenizer(Path(MODEL), hparams)
        mesh = models.build_mesh(hparams, jax.devices())
        reference = models.load_model(Path(MODEL), hparams, mesh)
        actor = models.build_actor(reference, hparams, mesh)
        self.engine = build_learner(actor, reference, tokenizer, lambda **_: [], hparams, mesh).rl_engine
        self.prompts = batch.rows(tokenizer.prompt, lambda prompt: len(tokenizer.encode(prompt)))
        self.at_once = train.rollout_prompts(hparams) * batch.samples

    def generate(self) -> list[Any]:
        return self.engine.generate(self.prompts, mode=Mode.TRAIN, micro_batch_size=self.at_once).tokens

    def reference(self) -> None:
        rows = jnp.ones((8, 512))
        for _ in range(6):
            rows = _forward(rows, _layers())
        rows.block_until_ready()

    def peak_bytes(self) -> int:
        return train.peak_memory()


@functools.cache
def _layers() -> list[tuple[jax.Array, jax.Array]]:
    return [(jnp.full((512, 1024), 1e-3), jnp.full((1024, 512), 1e-3)) for _ in range(96)]


@jax.jit
def _forward(rows: jax.Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    for up, down in layers:
        rows = jnp.tanh(rows + jax.nn.silu(rows @ up) @ down)
    return rows
