"""Turns a Hugging Face `config.json` into the config of Tunix's model of the same family."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import transformers
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params

from rl_trainer.tunix import ConfigurationError, patches


@dataclass(frozen=True)
class Architecture:
    model_class: type
    config: Any
    load_weights: Callable[..., Any]


def read_architecture(folder: Path, dtype: str, remat: str) -> Architecture:
    """Needs only `config.json`. A feature that Tunix's model would silently ignore is refused."""
    # transformers fills in what a config leaves out, and reads the older spellings of the rope settings.
    hf = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    if hf.model_type not in FAMILIES:
        raise ConfigurationError(f"Cannot load a {hf.model_type!r} model. Use one of: {', '.join(FAMILIES)}.")
    module, model_class, params, translate = FAMILIES[hf.model_type]
    config = translate(hf, jnp.dtype(dtype))
    config.remat_config = module.RematConfig[remat]
    return Architecture(model_class, config, params.create_model_from_safe_tensors)


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ConfigurationError(
            f"The model's config.json has {name} = {value!r}, but Tunix implements only {choices}. "
            "Use another model."
        )


def _shape(hf: Any) -> dict[str, int]:
    _require("attention_bias", getattr(hf, "attention_bias", False), False)
    return {
        "num_layers": hf.num_hidden_layers,
        "embed_dim": hf.hidden_size,
        "hidden_dim": hf.intermediate_size,
        "num_heads": hf.num_attention_heads,
        "num_kv_heads": hf.num_key_value_heads,
        "head_dim": getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
    }


def _llama_like(hf: Any) -> dict[str, Any]:
    _require("hidden_act", hf.hidden_act, "silu")
    theta = hf.rope_parameters["rope_theta"]
    return _shape(hf) | {"vocab_size": hf.vocab_size, "norm_eps": hf.rms_norm_eps, "rope_theta": theta}


def _llama(hf: Any, dtype: jnp.dtype) -> Any:
    _require("mlp_bias", hf.mlp_bias, False)
    config = patches.LlamaConfig(**_llama_like(hf))  # This family computes in the dtype of its weights.
    config.weight_tying = hf.tie_word_embeddings
    config.rope_frequencies = tuple(_rope_frequencies(hf.rope_parameters, config.head_dim).tolist())
    return config


def _rope_frequencies(rope: dict[str, Any], head_dim: int) -> np.ndarray:
    _require("rope_type", rope["rope_type"], "default", "linear", "llama3")
    frequencies: np.ndarray = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    if rope["rope_type"] == "llama3":
        # Waves that turn many times within the original context stay as they are, slow ones are stretched
        # by `factor`, and those in between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        band = [rope["low_freq_factor"], rope["high_freq_factor"]]
        frequencies *= np.interp(turns, band, [1 / rope["factor"], 1])
    return frequencies


def _qwen(hf: Any, dtype: jnp.dtype) -> Any:
    _require("rope_type", hf.rope_parameters["rope_type"], "default")
    _require("use_sliding_window", hf.use_sliding_window, False)
    return FAMILIES[hf.model_type][0].ModelConfig(
        **_llama_like(hf), use_tied_embedding=hf.tie_word_embeddings, dtype=dtype, param_dtype=dtype
    )


def _gemma3(hf: Any, dtype: jnp.dtype) -> Any:
    _require("hidden_activation", hf.hidden_activation, "gelu_pytorch_tanh")
    _require("rms_norm_eps", hf.rms_norm_eps, 1e-6)
    _require("tie_word_embeddings", hf.tie_word_embeddings, True)
    _require("final_logit_softcapping", hf.final_logit_softcapping, None)
    _require("use_bidirectional_attention", bool(hf.use_bidirectional_attention), False)
    pattern = itertools.cycle(gemma3.GEMMA3_ATTENTION_PATTERN)
    for index, (layer, kind) in enumerate(zip(hf.layer_types, pattern, strict=False)):
        expected = "full_attention" if kind is gemma3.AttentionType.GLOBAL else "sliding_attention"
        _require(f"layer_types[{index}]", layer, expected)

    norm = gemma3.QueryPreAttentionNormalisation
    query_norms = {
        hf.hidden_size // hf.num_attention_heads: norm.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS,
        hf.head_dim: norm.BY_ONE_OVER_SQRT_HEAD_DIM,
    }
    _require("query_pre_attn_scalar", hf.query_pre_attn_scalar, *query_norms)

    ropes = {}
    for scope, layer in [("local", "sliding_attention"), ("global", "full_attention")]:
        rope = hf.rope_parameters[layer]
        _require("rope_type", rope["rope_type"], "default", "linear")
        ropes[f"{scope}_base_frequency"] = rope["rope_theta"]
        ropes[f"{scope}_scale_factor"] = rope["factor"] if rope["rope_type"] == "linear" else 1.0

    return gemma3.ModelConfig(
        **_shape(hf),
        **ropes,
        num_embed=hf.vocab_size,
        sliding_window_size=hf.sliding_window,
        query_pre_attn_norm=query_norms[hf.query_pre_attn_scalar],
        param_dtype=dtype,
    )


# model_type: Tunix's model module, model class and weight loader, and our translation of the config.
FAMILIES: dict[str, tuple[ModuleType, type, ModuleType, Callable[[Any, jnp.dtype], Any]]] = {
    "gemma3_text": (gemma3, gemma3.Gemma3, gemma3_params, _gemma3),
    "llama": (llama, llama.Llama3, llama_params, _llama),
    "qwen2": (qwen2, qwen2.Qwen2, qwen2_params, _qwen),
    "qwen3": (qwen3, qwen3.Qwen3, qwen3_params, _qwen),
}
