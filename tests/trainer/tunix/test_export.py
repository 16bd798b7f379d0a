"""Each family's weights find their way back to transformers' names and layouts."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file
from tunix.rl import common

from rl_trainer.export import Request
from rl_trainer.tunix import export, models


def logits_of(model):
    tokens = jnp.arange(24).reshape(2, 12)
    mask = jnp.ones_like(tokens, bool)
    arguments = tokens, common.build_positions_from_mask(mask), None, common.make_causal_attn_mask(mask)
    return nnx.jit(lambda model: model(*arguments)[0])(model)


def request(base, output, **options):
    return Request(checkpoint=output, base=base, output=output, hparams={}, **options)


@pytest.mark.parametrize("name", ["llama", "llama-3-rope", "qwen2", "qwen3", "gemma3", "gemma3-scaled"])
def test_a_loaded_model_is_written_back_bit_for_bit(name, oracle, configure, mesh, tmp_path):
    export.write(models.load_model(oracle / name, configure(), mesh), None, request(oracle / name, tmp_path))
    original, written = (load_file(folder / "model.safetensors") for folder in (oracle / name, tmp_path))
    assert written.keys() == original.keys()
    assert all(np.array_equal(written[key], original[key]) for key in original)


@pytest.mark.parametrize(("name", "layers"), [("gemma3-scaled", ".*(_proj|_einsum)"), ("qwen2", ".*")])
def test_a_merged_adapter_gives_the_actors_logits(name, layers, oracle, configure, mesh, tmp_path):
    lora = {"rank": 2, "alpha": 6, "module_path": layers}
    hparams = configure({"model_config.lora_config": lora})
    base = models.load_model(oracle / name, hparams, mesh)
    actor, random = models.build_actor(base, hparams, mesh), np.random.default_rng(0)
    adapters = nnx.state(actor, nnx.LoRAParam)
    nnx.update(
        actor, jax.tree.map(lambda each: jnp.asarray(random.normal(0, 0.1, each.shape), "float32"), adapters)
    )

    shutil.copytree(oracle / name, tmp_path, dirs_exist_ok=True)
    export.write(actor, lora, request(oracle / name, tmp_path, merge=True))
    expected = logits_of(actor)
    assert np.abs(logits_of(base) - expected).max() > 0.1
    assert np.abs(logits_of(models.load_model(tmp_path, configure(), mesh)) - expected).max() < 1e-3
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == (layers != ".*")
