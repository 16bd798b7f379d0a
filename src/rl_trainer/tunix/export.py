"""An Orbax checkpoint of Tunix's as a Hugging Face model or a PEFT adapter, with no torch."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file
from tunix.sft.checkpoint_manager import CheckpointManager

from rl_trainer.export import ADAPTER_PREFIX, ADAPTER_WEIGHTS, Request, write_adapter_config
from rl_trainer.tunix import models, schema

Weights = dict[str, np.ndarray]

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Tunix's name for a module -> transformers', where they differ. Gemma fuses some projections into one.
_MODULES = {
    "embedder": ["embed_tokens"],
    "final_norm": ["norm"],
    "attn": ["self_attn"],
    "q_einsum": ["q_proj"],
    "kv_einsum": ["k_proj", "v_proj"],
    "qkv_einsum": ["q_proj", "k_proj", "v_proj"],
    "attn_vec_einsum": ["o_proj"],
    "_query_norm": ["q_norm"],
    "_key_norm": ["k_norm"],
    "pre_attention_norm": ["input_layernorm"],
    "post_attention_norm": ["post_attention_layernorm"],
    "pre_ffw_norm": ["pre_feedforward_layernorm"],
    "post_ffw_norm": ["post_feedforward_layernorm"],
}


def export(request: Request) -> None:
    hparams = schema.with_defaults(request.hparams | {"mesh": {"fsdp": 1, "tp": 1}})
    lora = hparams["model_config"]["lora_config"]
    mesh = models.build_mesh(hparams, jax.devices()[:1])
    actor = models.build_actor(models.load_model(request.base, hparams, mesh), hparams, mesh)
    checkpoints = CheckpointManager(str(request.checkpoint.parent))
    checkpoints.maybe_restore(actor, step=int(request.checkpoint.name), restore_only_lora_params=bool(lora))
    checkpoints.close()
    write(actor, lora, request)


def write(actor: Any, lora: dict[str, Any] | None, request: Request) -> None:
    adapters = _adapters(actor)
    if lora and not request.merge:
        named = {
            f"{ADAPTER_PREFIX}{layer}.lora_{half}.weight": matrix
            for layer, pair in adapters.items()
            for half, matrix in zip("AB", pair, strict=True)
        }
        save_file(_as(request.dtype, named), request.output / ADAPTER_WEIGHTS, {"format": "pt"})
        write_adapter_config(request.output, named, lora["rank"], lora["alpha"])
        return

    weights, config = _weights(actor), json.loads((request.base / "config.json").read_bytes())
    if HEAD in adapters and f"{HEAD}.weight" not in weights:
        # The adapter changes the tied matrix only where it makes logits, so the two uses part.
        weights[f"{HEAD}.weight"], config["tie_word_embeddings"] = weights[f"{EMBEDDING}.weight"], False
    for layer, (down, up) in adapters.items():
        assert lora
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + lora["alpha"] / lora["rank"] * up @ down
    dtype = request.dtype or ("float32" if lora else weights[f"{EMBEDDING}.weight"].dtype.name)
    save_file(_as(dtype, weights), request.output / "model.safetensors", {"format": "pt"})
    config |= {"dtype": dtype, "torch_dtype": dtype}  # transformers 5 and 4 spell it differently.
    (request.output / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _weights(actor: Any) -> Weights:
    weights = {}
    for path, value in _arrays(actor, nnx.Not(nnx.LoRAParam)).items():
        if path[-1].endswith("_bias"):  # Qwen2 keeps q_bias beside q_proj.
            weights[f"{_layers((*path[:-1], path[-1].replace('bias', 'proj')))[0]}.bias"] = value
            continue
        layers = _layers(path[:-1])
        for layer, part in zip(layers, np.split(_as_in_torch(path[-2], value), len(layers)), strict=True):
            weights[f"{layer}.weight"] = part
    return weights


def _as_in_torch(module: str, value: np.ndarray) -> np.ndarray:
    """A projection as (outputs, inputs), with its heads side by side."""
    if value.ndim == 1 or module == "embedder":
        return value
    if module in ("o_proj", "attn_vec_einsum"):  # (heads, head size, hidden)
        return value.reshape(-1, value.shape[-1]).T
    if module.endswith("_einsum"):  # ([projections,] heads, hidden, head size)
        value = np.moveaxis(value, -2, 0)
    return value.reshape(value.shape[0], -1).T


def _adapters(actor: Any) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Layer -> PEFT's A and B. Qwix keeps the rank last in its first matrix, and first in its second."""
    arrays, adapters = _arrays(actor, nnx.LoRAParam), {}
    for path, first in arrays.items():
        if path[-1].endswith("lora_a"):
            second = arrays[(*path[:-1], path[-1].replace("lora_a", "lora_b"))]
            down, up = first.reshape(-1, len(second)).T, second.reshape(len(second), -1).T
            layers = [HEAD] if path[0] == "embedder" else _layers(path[:-1])
            for layer, part in zip(layers, np.split(up, len(layers)), strict=True):
                adapters[layer] = down, part
    return adapters


def _arrays(actor: Any, kind: Any) -> dict[tuple[str, ...], np.ndarray]:
    state = nnx.to_flat_state(nnx.state(actor, nnx.All(nnx.Param, kind)))
    return {tuple(map(str, path)): np.asarray(variable.get_value()) for path, variable in state}


def _layers(module: tuple[str, ...]) -> list[str]:
    if module == (HEAD,):
        return [HEAD]
    parent = ".".join(["model", *(_MODULES.get(name, [name])[0] for name in module[:-1])])
    return [f"{parent}.{name}" for name in _MODULES.get(module[-1], [module[-1]])]


def _as(dtype: str | None, weights: Weights) -> Weights:
    # safetensors writes an array's memory as it lies, so a transposed view must be copied first.
    return {
        name: np.ascontiguousarray(value, jnp.dtype(dtype or value.dtype)) for name, value in weights.items()
    }


if __name__ == "__main__":
    export(Request.from_stdin())
