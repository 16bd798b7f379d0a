"""These tests run in the tunix-cpu environment. TORCH_ORACLE names the folder that torch_oracle.py wrote."""

import json
import os
import shutil
import string
from pathlib import Path

import jax
import pytest
import tokenizers
import transformers

from rl_trainer.tunix import models, schema
from rl_trainer.tunix.__main__ import parse

jax.config.update("jax_num_cpu_devices", 4)

SMALL = {
    "mesh.fsdp": 2,
    "mesh.tp": 2,
    "model_config.dtype": "float32",
    "batch_size": 4,
    "grpo_config.num_generations": 4,
    "rollout_config.max_prompt_length": 16,
    "rollout_config.max_tokens_to_generate": 12,
    "rl_training_config.max_steps": 2,
}


@pytest.fixture(scope="session")
def oracle():
    return Path(os.environ["TORCH_ORACLE"])


@pytest.fixture(scope="session")
def configure():
    return lambda changes={}: schema.with_defaults(
        parse([f"{key}={json.dumps(value)}" for key, value in (SMALL | changes).items()])
    )


@pytest.fixture(scope="session")
def mesh(configure):
    return models.build_mesh(configure(), jax.devices())


@pytest.fixture
def run_folder(oracle, tmp_path):
    """Makes a run's inputs for one of the oracle's models. As in SmolLM2, the pad token ends each turn."""

    def make(name="llama", questions=tuple("abcdefgh")):
        model = tmp_path / "inputs" / "model"
        shutil.copytree(oracle / name, model)
        vocabulary = ["<unk>", "<s>", "</s>", *string.digits, *string.ascii_letters][:64]
        characters = tokenizers.models.BPE(
            {token: i for i, token in enumerate(vocabulary)}, [], unk_token="<unk>"
        )
        backend = tokenizers.Tokenizer(characters)
        backend.decoder = tokenizers.decoders.Fuse()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
            chat_template="{% for message in messages %}{{ message.content }}</s>{% endfor %}",
        ).save_pretrained(model)
        rows = [
            {
                "data_source": "toy",
                "prompt": [{"role": "user", "content": q}],
                "reward_model": {"ground_truth": q},
            }
            for q in questions
        ]
        for split in ("train", "validation"):
            (tmp_path / "inputs" / f"{split}.jsonl").write_text(
                "".join(json.dumps(row) + "\n" for row in rows)
            )
        return tmp_path

    return make
