"""Runs in the tunix-tpu environment. Holds the probe against real training and a finished compile."""

import gc
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src.interpreters import pxla
from jax.sharding import NamedSharding, PartitionSpec

from rl_trainer.tunix import models, schema
from rl_trainer.tunix.learner import build_learner
from rl_trainer.tunix.memory import compiler, programs, rehearsal
from rl_trainer.tunix.tokenizer import Tokenizer

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "vocab_size": 512,
}
NAMES = {
    "prefill": "jit(_prefill_fn)",
    "decode": "jit(_decode_fn)",
    "reference": "jit(compute_per_token_logps)",
    "train": "jit(_train_step)",
}


def configure(lora, learning_rate=1e-6):
    return schema.with_defaults(
        {
            "mesh": {"fsdp": 2, "tp": 2},
            "model_config": {"dtype": "float32", "lora_config": lora},
            "batch_size": 2,
            "rollout_config": {"max_prompt_length": 4, "max_tokens_to_generate": 4},
            "rl_training_config": {
                "max_steps": 1,
                "train_micro_batch_size": 1,
                "rollout_micro_batch_size": 2,
                "actor_optimizer_config": {"learning_rate": learning_rate},
            },
        }
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    return tmp_path


@pytest.fixture
def mesh():
    return models.build_mesh(configure(None), jax.devices())


def argument_types(module):
    signature = re.search(r"func\.func public @main\((.*)\) ->", module)[1]
    return re.findall(r"%arg\d+: (tensor<.*?>)", signature)


def bytes_on_first_device():
    gc.collect()
    shards = [array.addressable_shards[0].data for array in jax.live_arrays()]
    return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())


@pytest.mark.parametrize("lora", [{"rank": 16, "alpha": 16}, None], ids=["lora", "full"])
def test_rehearsal_matches_a_real_step(folder, mesh, lora):
    hparams = configure(lora)
    step = rehearsal.rehearse(folder, hparams, mesh)

    jax.clear_caches()
    before = bytes_on_first_device()
    reference = models.random_model(folder, hparams)
    state = nnx.state(reference)
    nnx.update(reference, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
    del state
    actor = models.build_actor(reference, hparams, mesh)
    tokenizer = Tokenizer(rehearsal._OneToken(), end_ids=(1,))
    learner = build_learner(actor, reference, tokenizer, rehearsal._no_reward, hparams, mesh)
    with mock.patch.object(pxla, "_cached_compilation", wraps=pxla._cached_compilation) as compiles:
        learner.train([{"prompts": np.array(["a", "b"])}])

    real = {call.args[1]: str(call.args[0]) for call in compiles.call_args_list}
    for name, jitted in NAMES.items():
        assert argument_types(step.programs[name]["module"]) == argument_types(real[jitted]), name
    resident = sum(step.buffers[name] for name in ("reference", "actor_alone", "optimizer", "accumulator"))
    assert bytes_on_first_device() - before == pytest.approx(resident, rel=0.01)


def test_sharding_constraints_reach_the_compiler(folder, mesh):
    module = rehearsal.rehearse(folder, configure(None), mesh).programs["reference"]["module"]
    assert "sdy.sharding_constraint" in module


def test_learning_rate_changes_the_program_but_not_its_plan(folder, mesh, tmp_path):
    planner = programs.Planner("v5e", [2, 2, 1], tmp_path)
    slow, fast = (
        planner.plan("train", rehearsal.rehearse(folder, configure(None, rate), mesh).programs["train"])
        for rate in (1e-6, 1e-3)
    )
    assert slow.pop("hash") != fast.pop("hash")
    assert slow == fast


def square_of_products(mesh, rows):
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.bfloat16, sharding=NamedSharding(mesh, PartitionSpec("fsdp")))

    function = jax.jit(lambda x, w: (jnp.tanh(x @ w) @ w.T @ w) @ w.T)
    return programs.lower(mesh, function, shape(rows, 1024), shape(1024, 8192))


def test_stopping_early_gives_the_finished_executable_s_figures(mesh, tmp_path):
    program = square_of_products(mesh, 32768)
    early = programs.Planner("v5e", [2, 2, 1], tmp_path).plan("test", program)
    finished = programs.Planner("v5e", [2, 2, 1], tmp_path, to_the_end=True).plan("test", program)[
        "executable"
    ]
    assert early["temporaries"] > 2**27
    assert early["temporaries"] == pytest.approx(finished["temp_size_in_bytes"], rel=0.01)
    assert early["arguments"] == finished["argument_size_in_bytes"]
    assert early["outputs"] == finished["output_size_in_bytes"] - finished["alias_size_in_bytes"]


def test_a_hopeless_program_is_refused_in_the_compiler_s_words(mesh, tmp_path):
    plan = programs.Planner("v5e", [2, 2, 1], tmp_path).plan("test", square_of_products(mesh, 2**26))
    assert "hbm" in plan["refusal"].lower() or "device memory" in plan["refusal"]


def test_an_unknown_dump_format_is_an_error_and_not_zero_bytes():
    with pytest.raises(ValueError, match="format has changed"):
        compiler.read_assignment("buffer 0: 512 bytes, parameter 0")
