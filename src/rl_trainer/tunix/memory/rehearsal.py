"""One step of the real learner, with shapes for weights and every large program caught before it runs.

The learner runs on virtual CPU devices, in a mesh like the slice's. Its own code batches, pads and shards
the inputs, so each program is lowered with the arguments that training would give it.

This module holds all that the probe needs of Tunix's internals. If an upgrade moves one of them, a real
program meets a shape where it expects an array, which stops the probe.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from tunix.rl import common
from tunix.sft import sharding_utils

from rl_trainer.tunix import Hparams, models
from rl_trainer.tunix.learner import build_learner
from rl_trainer.tunix.memory.programs import lower
from rl_trainer.tunix.tokenizer import Tokenizer

Catch = Callable[..., None]


@dataclass(frozen=True)
class Step:
    programs: dict[str, dict[str, Any]]
    """`prefill`, `decode`, `reference` (unless beta is 0) and `train`, lowered."""
    buffers: dict[str, int]
    """The bytes on one chip of what outlives a program."""


class _Finished(Exception):
    """The last program has been caught."""


class _OneToken:
    """Stands in for a Hugging Face tokenizer. Tunix pads every sequence to its limit, so any text will do."""

    def encode(self, text: str, **options: Any) -> list[int]:
        return [0]

    def decode(self, ids: list[int], **options: Any) -> str:
        return ""


def rehearse(folder: Path, hparams: Hparams, mesh: Mesh) -> Step:
    """`folder` needs only the model's `config.json`."""
    learner = _build(folder, hparams, mesh)
    engine = learner.rl_engine
    trainer, sampler, worker = engine.actor_trainer, engine.rollout._sampler, engine.inference_worker
    # Arrays that two variables share part with the first update. Only a shared variable saves memory.
    of_reference = {id(variable) for variable in _variables(worker.state)}
    own = nnx.state(trainer.model, lambda path, variable: id(variable) not in of_reference)
    give_shapes(trainer, mesh)
    worker.state = _shapes(worker.state, mesh)
    sampler._flattened_transformer_state = _variables(nnx.variables(trainer.model))
    step = Step(
        programs={},
        buffers={
            "reference": _bytes(worker.state),
            "actor": _bytes(nnx.state(trainer.model)),
            "actor_alone": _bytes(_shapes(own, mesh)),
            "optimizer": _bytes(nnx.state(trainer.optimizer)),
            "accumulator": _bytes(nnx.state(trainer.grad_accumulator)),
        },
    )

    def catch(name: str, *call: Any, **kwargs: Any) -> None:
        if name not in step.programs:  # Later micro-batches have the same shapes.
            step.programs[name] = lower(mesh, *call, **kwargs)

    _catch_sampler(sampler, catch, step.buffers)
    _catch_reference(worker, catch)
    _catch_update(trainer, catch)
    with contextlib.suppress(_Finished), mock.patch.object(engine, "close"):
        learner.train([{"prompts": np.array(["prompt"] * hparams["batch_size"])}])
    return step


def _build(folder: Path, hparams: Hparams, mesh: Mesh) -> Any:
    """The learner as training builds it. Its arrays are spent tracers, which hold only their shapes."""
    built = []

    def build() -> None:
        reference = models.random_model(folder, hparams)
        actor = models.build_actor(reference, hparams, mesh)
        tokenizer = Tokenizer(_OneToken(), end_ids=(1,))
        built.append(build_learner(actor, reference, tokenizer, _no_reward, hparams, mesh))

    jax.eval_shape(build)
    return built[0]


def _no_reward(prompts: list[str], **batch: Any) -> list[float]:
    return [0.0] * len(prompts)


def give_shapes(trainer: Any, mesh: Mesh) -> None:
    """Replaces the arrays of a trainer that was built under `jax.eval_shape` with sharded shapes."""
    for name in ("model", "optimizer", "grad_accumulator"):
        graph, state = nnx.split(getattr(trainer, name))
        setattr(trainer, name, nnx.merge(graph, _shapes(state, mesh)))


def _shapes(state: Any, mesh: Mesh) -> Any:
    """Sharded by their annotations, as Tunix's loader and trainer do it."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        state,
        nnx.get_named_sharding(state, mesh),
    )


def _variables(state: Any) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _bytes(tree: Any) -> int:
    shards = [(x.sharding.shard_shape(x.shape) if x.sharding else x.shape, x) for x in jax.tree.leaves(tree)]
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in shards)


def _catch_sampler(sampler: Any, catch: Catch, buffers: dict[str, int]) -> None:
    start = sampler.init_sample_state
    prefill, decode = sampler._compiled_prefill_fn, sampler._compiled_decode_fn

    def start_with_shapes(*args: Any, **kwargs: Any) -> Any:
        state = jax.eval_shape(lambda: start(*args, **kwargs))
        buffers["whole_cache"] = _bytes(state.cache)
        return state

    def catch_prefill(weights: Any, state: Any, **kwargs: Any) -> Any:
        catch("prefill", prefill, weights, state, **kwargs)
        return state

    def catch_decode(weights: Any, state: Any) -> Any:
        catch("decode", decode, weights, state)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.replace(cache=None))

    sampler.init_sample_state = start_with_shapes
    sampler._compiled_prefill_fn, sampler._compiled_decode_fn = catch_prefill, catch_decode


def _catch_reference(worker: Any, catch: Catch) -> None:
    program = common.compute_per_token_logps

    def catch_logps(graph: Any, state: Any, prompts: Any, completions: Any, **kwargs: Any) -> Any:
        catch("reference", program, graph, state, prompts, completions, **kwargs)
        return jnp.zeros_like(completions, jnp.float32)

    # The loss calls the same function, so it is replaced only while the reference worker runs.
    replace = mock.patch.object(common, "compute_per_token_logps", catch_logps)
    worker.get_ref_per_token_logps = replace(worker.get_ref_per_token_logps)


def _catch_update(trainer: Any, catch: Catch) -> None:
    def catch_train(examples: Any, *args: Any) -> None:
        catch("train", *train_call(trainer, examples[0]), is_update_step=jnp.array(True))
        raise _Finished

    trainer.train = catch_train


def train_call(trainer: Any, example: Any) -> tuple[Any, ...]:
    """The jitted step and its arguments, as `PeftTrainer.train` puts them together inside the mesh."""
    with mock.patch.object(trainer, "_shard_optimizer"):  # `give_shapes` has done that.
        step, _ = trainer.jit_train_and_eval_step()
    return step.func, *step.args, sharding_utils.shard_input(example, trainer.config.data_sharding_axis)
