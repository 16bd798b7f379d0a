"""Everything that depends on Tunix's or Qwix's internals.

Each entry says what upstream does. tests/trainer/tunix/test_patches.py shows that it still does, so a
test fails when an upgrade makes a patch wrong or needless.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.generate import utils as generate_utils
from tunix.models.llama3 import model as llama
from tunix.rl import rl_cluster
from tunix.rl import utils as rl_utils


@dataclasses.dataclass(slots=True)
class LlamaConfig(llama.ModelConfig):
    """Tunix's Llama config, plus the rotary frequencies (radians per position) that `apply` makes it use."""

    rope_frequencies: tuple[float, ...] = ()


_frequencies: contextvars.ContextVar[tuple[float, ...]] = contextvars.ContextVar("rope_frequencies")


@functools.cache
def apply() -> None:
    """Installs the patches that replace upstream functions. Later calls do nothing."""
    _honour_llama_rope()
    _keep_end_token()


def _honour_llama_rope() -> None:
    """Llama's attention never passes `rope_theta` on, so every model runs with 1e6, and it has no scaling.

    The text still reads well, but the logits are those of another model.
    """
    block = llama.Attention.block

    def block_with_frequencies(attention: Any, *args: Any, **kwargs: Any) -> Any:
        token = _frequencies.set(attention.config.rope_frequencies)
        try:
            return block(attention, *args, **kwargs)
        finally:
            _frequencies.reset(token)

    def apply_rope(inputs: jax.Array, positions: jax.Array, head_dim: int) -> jax.Array:
        angles = positions[..., None, None] * np.array(_frequencies.get(), np.float32)
        real, imaginary = jnp.split(inputs, [head_dim // 2], axis=-1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        return jnp.concatenate(rotated, axis=-1).astype(inputs.dtype)

    llama.Attention.block = block_with_frequencies
    llama.apply_rope = apply_rope


def _keep_end_token() -> None:
    """The sampler cuts each response just before its end token, so stopping is never rewarded or punished."""
    find_end: Callable[[np.ndarray, Any], int] = generate_utils.np_find_first_eos_idx
    generate_utils.np_find_first_eos_idx = lambda ids, ends: min(find_end(ids, ends) + 1, len(ids))


class LoraProvider(qwix.LoraProvider):
    """Lets float32 adapters sit on a bfloat16 model.

    Qwix adds the adapter's output to the layer's as it is. That would turn every later activation into
    float32, which the bfloat16 KV cache refuses.
    """

    def dot_general(self, lhs: jax.Array, rhs: jax.Array, *args: Any, **kwargs: Any) -> Any:
        return _narrowed(super().dot_general(lhs, rhs, *args, **kwargs), lhs, rhs)

    def einsum(self, einsum_str: str, *operands: jax.Array, **kwargs: Any) -> Any:
        return _narrowed(super().einsum(einsum_str, *operands, **kwargs), *operands)


def _narrowed(result: jax.Array, *operands: jax.Array) -> jax.Array:
    return result.astype(jnp.result_type(*operands))


class Engine(rl_cluster.RLEngine):
    """An RLEngine that takes our rollout and reference workers, and never reads an array's placement.

    Naming a rollout class in `ClusterConfig` makes Tunix assume a second copy of the weights and sync it
    every step, so the workers are swapped in afterwards. Upstream also snapshots the whole model to host
    memory at start-up. Only `use_rollout_logps=False` and the `sampler_*` options read that snapshot, and
    with shared weights it is never refreshed, so the schema leaves them out and the snapshot is skipped.
    Without those reads the engine can be built under `nnx.eval_shape`.
    """

    def __init__(self, *, rollout: Any, inference_worker: Any, **kwargs: Any) -> None:
        with mock.patch.object(rl_utils, "put_params_on_memory_kind", return_value=None):
            super().__init__(**kwargs)
        self._rollout = rollout
        self._inference_worker = inference_worker
        _update_in_place(self.actor_trainer)

    def _load_model(self, model_or_path: Any, mesh: Any, data_type: Any = None) -> Any:
        return model_or_path  # Already on the mesh.


def _update_in_place(trainer: Any) -> None:
    """The train step donates the optimizer but not the model, so it returns a copy of every weight.

    With LoRA that makes three backbones: the reference's, the actor's and the new one. Donated, there is one.
    """
    jit = nnx.jit

    def donating_jit(step: Callable[..., Any], donate_argnames: tuple[str, ...] = ()) -> Any:
        return jit(step, donate_argnames=("model", *donate_argnames) if donate_argnames else ())

    with_donation = mock.patch.object(nnx, "jit", donating_jit)
    trainer.jit_train_and_eval_step = with_donation(trainer.jit_train_and_eval_step)


def flush_update_metrics(trainer: Any) -> None:
    """The trainer holds an update's loss back until the next update. A step's record needs it now."""
    trainer._write_train_metrics()


def set_updates_done(trainer: Any, updates: int) -> None:
    """Continues the trainer's count, which ends the run and labels its metrics, after our own restore."""
    trainer._train_steps = updates
