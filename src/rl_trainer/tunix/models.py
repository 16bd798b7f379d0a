"""The mesh, and the reference and actor models on it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jax.sharding import AxisType, Mesh

from rl_trainer.tunix import ConfigurationError, Hparams, patches
from rl_trainer.tunix.architectures import Architecture, read_architecture


def build_mesh(hparams: Hparams, devices: Sequence[Any]) -> Mesh:
    fsdp, tp = hparams["mesh"]["fsdp"] or len(devices), hparams["mesh"]["tp"] or 1
    # Given too many devices, jax.make_mesh takes the first few and leaves the rest idle without a word.
    if fsdp * tp != len(devices):
        raise ConfigurationError(
            f"mesh.fsdp x mesh.tp = {fsdp} x {tp} = {fsdp * tp}, but JAX finds {len(devices)} devices. "
            "Choose the target or --hardware that matches this machine."
        )
    # Tunix leaves most shardings for the compiler to infer, which JAX's default Explicit axes forbid.
    return jax.make_mesh((fsdp, tp), ("fsdp", "tp"), (AxisType.Auto, AxisType.Auto), devices=devices)


def load_model(folder: Path, hparams: Hparams, mesh: Mesh) -> Any:
    """The pretrained model, sharded over the mesh."""
    architecture = _architecture(folder, hparams)
    dtype = jnp.dtype(hparams["model_config"]["dtype"])
    if not any(folder.glob("*.safetensors")):
        raise ConfigurationError(
            f"{folder.resolve()} holds no *.safetensors file. Save the model in that format."
        )
    return architecture.load_weights(str(folder), architecture.config, mesh, dtype)


def random_model(folder: Path, hparams: Hparams) -> Any:
    """What `load_model` returns, from `config.json` alone. Under `nnx.eval_shape` it takes no memory."""
    architecture = _architecture(folder, hparams)
    graph, state = nnx.split(architecture.model_class(architecture.config, rngs=nnx.Rngs(0)))
    return nnx.merge(graph, jax.tree.map(lambda x: x.astype(hparams["model_config"]["dtype"]), state))


def _architecture(folder: Path, hparams: Hparams) -> Architecture:
    patches.apply()
    settings = hparams["model_config"]
    return read_architecture(folder, settings["dtype"], settings["remat_config"])


def build_actor(reference: Any, hparams: Hparams, mesh: Mesh) -> Any:
    """The model to train: a copy of the reference, or adapters on the reference's own variables.

    The train step consumes the actor's arrays and returns new ones, so sharing arrays alone would not do.
    """
    settings = hparams["model_config"]
    if settings["lora_config"] is None:
        return jax.tree.map(jnp.copy, reference)

    graph, adapters, _ = nnx.split(_trace_lora(reference, settings["lora_config"]), nnx.LoRAParam, ...)
    if not adapters:  # Tunix would go on to train every weight instead.
        layers = sorted(
            {str(path[-2]) for path, leaf in nnx.to_flat_state(nnx.state(reference)) if leaf.ndim > 1}
        )
        raise ConfigurationError(
            f"model_config.lora_config.module_path = {settings['lora_config']['module_path']!r} matches no "
            f"layer. It must match whole paths such as layers/0/mlp/up_proj. The layers: {', '.join(layers)}."
        )

    # float32 whatever the model's dtype: bfloat16 would round away steps of the size that RL takes.
    key = jax.random.key(settings["rng_seed"])
    for index, (path, adapter) in enumerate(nnx.to_flat_state(adapters)):
        if str(path[-1]).endswith("lora_a"):
            bound = math.sqrt(6 / math.prod(adapter.shape[:-1]))  # He's uniform initialiser, as in Qwix.
            value = jax.random.uniform(
                jax.random.fold_in(key, index), adapter.shape, jnp.float32, -bound, bound
            )
        else:
            value = jnp.zeros(adapter.shape, jnp.float32)
        adapter.set_value(value)
    adapters = jax.device_put(adapters, nnx.get_named_sharding(adapters, mesh))
    return nnx.merge(graph, adapters, nnx.state(reference))


def _trace_lora(model: Any, lora_config: Hparams) -> Any:
    """The model with adapters, as shapes. Qwix finds the layers by calling it, which tracing makes free."""

    def adapt(model: Any) -> Any:
        provider = patches.LoraProvider(**lora_config)
        return qwix.apply_lora_to_model(model, provider, rngs=nnx.Rngs(0), **model.get_model_input())

    # An adapter that is created inside a rematerialised block is lost when the block returns.
    remat = model.config.remat_config
    model.config.remat_config = type(remat).NONE
    try:
        return nnx.eval_shape(adapt, nnx.clone(model))
    finally:
        model.config.remat_config = remat
