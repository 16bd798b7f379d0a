import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tunix.common.datatypes import Mode
from tunix.rl import common

from rl_trainer.tunix import ConfigurationError, models
from rl_trainer.tunix.learner import build_learner
from rl_trainer.tunix.tokenizer import PAD_ID, load_tokenizer

TINY = ["llama", "llama-3-rope", "llama-linear-rope", "qwen2", "qwen3", "gemma3", "gemma3-scaled"]
LORA = {"model_config.lora_config": {"rank": 4, "alpha": 4}}


@nnx.jit
def logits_of(model, tokens):
    mask = jnp.ones_like(tokens, bool)
    return model(tokens, common.build_positions_from_mask(mask), None, common.make_causal_attn_mask(mask))[0]


def largest_error(model, expected_file):
    expected = np.load(expected_file)
    return np.abs(logits_of(model, expected["tokens"]) - expected["logits"]).max()


@pytest.mark.parametrize("name", TINY)
def test_each_family_gives_the_logits_of_transformers(name, oracle, configure, mesh):
    model = models.load_model(oracle / name, configure(), mesh)
    assert largest_error(model, oracle / f"{name}.npz") < 1e-4


def test_smollm2_gives_the_logits_of_transformers(oracle, configure):
    hparams = configure({"mesh.fsdp": 1, "mesh.tp": 3})
    model = models.load_model(oracle / "pretrained", hparams, models.build_mesh(hparams, jax.devices()[:3]))
    error = largest_error(model, oracle / "pretrained.npz")
    print(f"SmolLM2's largest logit error: {error:.2g}")
    assert error < 1e-3


def test_smollm2_prompts_are_the_tokens_of_its_chat_template(oracle, configure):
    tokenizer = load_tokenizer(oracle / "pretrained", configure())
    chat = [{"role": "user", "content": "What is 2 + 2?"}]
    expected = tokenizer.hf.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(tokenizer.prompt(chat)) == expected
    assert tokenizer.hf.pad_token_id in expected
    assert tokenizer.pad_id() not in expected


def test_a_tokenizer_can_come_from_another_folder(oracle, configure):
    with pytest.raises(ConfigurationError, match="tokenizer_path"):
        load_tokenizer(oracle / "llama", configure())
    elsewhere = configure({"tokenizer_config.tokenizer_path": str(oracle / "pretrained")})
    assert len(load_tokenizer(oracle / "llama", elsewhere).hf) == 49152


def test_end_tokens_include_those_of_the_generation_config(run_folder, configure):
    model = run_folder() / "inputs" / "model"
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 40]}')
    assert load_tokenizer(model, configure()).end_ids == (2, 40)
    assert load_tokenizer(model, configure({"rollout_config.eos_tokens": [7]})).end_ids == (7,)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"model_type": "mistral"}, "mistral"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "yarn"),
        ("gemma3", {"layer_types": ["full_attention"] * 6}, "layer_types"),
    ],
)
def test_what_tunix_would_ignore_is_refused(name, change, named, oracle, configure, tmp_path):
    config = json.loads((oracle / name / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigurationError, match=named):
        models.random_model(tmp_path, configure())


def test_a_mesh_that_leaves_devices_idle_is_refused(configure):
    with pytest.raises(ConfigurationError, match="1 x 2 = 2, but JAX finds 4"):
        models.build_mesh(configure({"mesh.fsdp": 1}), jax.devices())


def test_adapters_that_match_no_layer_are_refused(oracle, configure, mesh):
    hparams = configure({"model_config.lora_config": {"rank": 4, "alpha": 4, "module_path": "q_proj"}})
    with pytest.raises(ConfigurationError, match=r"matches no layer.*up_proj"):
        models.build_actor(models.load_model(oracle / "llama", hparams, mesh), hparams, mesh)


@pytest.mark.parametrize(("name", "per_layer"), [("llama", 7), ("qwen2", 7), ("qwen3", 7), ("gemma3", 6)])
def test_adapters_are_float32_and_share_the_bfloat16_backbone(name, per_layer, oracle, configure, mesh):
    hparams = configure(LORA | {"model_config.dtype": "bfloat16", "model_config.remat_config": "DECODER"})
    reference = models.load_model(oracle / name, hparams, mesh)
    actor = models.build_actor(reference, hparams, mesh)
    _, adapters, backbone = nnx.split(actor, nnx.LoRAParam, ...)

    assert [x.dtype for x in jax.tree.leaves(adapters)] == [jnp.float32] * 2 * per_layer * len(actor.layers)
    assert actor.layers[0].mlp.up_proj.kernel_lora_b[...].sharding.spec == jax.P(None, "tp")
    assert list(map(id, jax.tree.leaves(backbone))) == list(map(id, jax.tree.leaves(nnx.state(reference))))
    hidden, _ = nnx.eval_shape(lambda model: model(**model.get_model_input(), skip_lm_head=True), actor)
    assert hidden.dtype == jnp.bfloat16


@pytest.mark.parametrize("name", ["llama-3-rope", "qwen3", "gemma3"])
def test_sampling_with_the_cache_agrees_with_the_reference(name, run_folder, configure, mesh):
    """With padded prompts, and beyond Gemma's window. New adapters must change nothing."""
    hparams = configure(
        LORA | {"grpo_config.num_iterations": 2, "rl_training_config.compute_logps_chunk_size": 5}
    )
    folder = run_folder(name) / "inputs" / "model"
    reference = models.load_model(folder, hparams, mesh)
    actor = models.build_actor(reference, hparams, mesh)
    tokenizer = load_tokenizer(folder, hparams)
    engine = build_learner(actor, reference, tokenizer, lambda **_: [], hparams, mesh).rl_engine

    output = engine.generate(["ab</s>", "abcdefghij</s>"], mode=Mode.TRAIN)
    responses = np.array([np.pad(ids, (0, 12 - len(ids)), constant_values=PAD_ID) for ids in output.tokens])
    scored = engine.get_ref_per_token_logps(output.left_padded_prompt_tokens, responses, PAD_ID, 2)
    for sampled, expected in zip(output.logprobs, np.asarray(scored), strict=True):
        np.testing.assert_allclose(sampled, expected[: len(sampled)], atol=1e-4)
