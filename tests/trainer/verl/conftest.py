"""Tiny random models inside verl's real engines. These tests run in a verl image's environment."""

import os

os.environ.update(VERL_PLATFORM="cpu", VERL_USE_EXTERNAL_MODULES="rl_trainer.verl.plugin")

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support import tiny

torch.set_num_threads(1)  # Tiny tensors gain nothing from more, and lose much on a busy machine.

FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A model of each family, with weights so large that any leak between tokens shows."""
    shape = {
        "vocab_size": len(tiny.VOCABULARY),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    made = {}
    for family, extra in FAMILIES.items():
        made[family] = str(tiny.write_model(tmp_path_factory.mktemp(family)))
        config = AutoConfig.for_model(family, **shape, **extra)
        AutoModelForCausalLM.from_config(config).save_pretrained(made[family])
    return made


@pytest.fixture(params=FAMILIES)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
