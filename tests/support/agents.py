"""The shipped environments outside a trainer, and a model with a handful of words for learning tests."""

import json
import re
import sys
from types import ModuleType

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from support import ROOT, tiny

GAME = ROOT / "recipes/verl-simuser-grpo/v2"
TERMINAL = ROOT / "recipes/verl-terminal-grpo/v2"

TASK_TOML = """\
[environment]
docker_image = "debian:bookworm-slim"
workdir = "/app"
network_mode = "no-network"
"""
# The assistant has no heading, so the last token before its turn is the last that it observed.
_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"


def task_module(recipe_folder):
    """A recipe's task.py, as a trainer imports it."""
    module = sys.modules["task"] = ModuleType("task")
    module.__file__ = str(recipe_folder / "task.py")
    exec(compile((recipe_folder / "task.py").read_bytes(), module.__file__, "exec"), vars(module))
    return module


def write_task(folder, *, test="echo 1 >/logs/verifier/reward.txt", toml=TASK_TOML, files=None):
    own = {"task.toml": toml, "instruction.md": "Do it.\n", "tests/test.sh": f"#!/bin/bash\n{test}\n"}
    for name, text in (own | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_model(folder, words):
    """A random model whose tokens are `words`, which may be whole sentences. Other text is unknown."""
    vocabulary = ["<unk>", "</s>", *words]
    tiny.write_model(folder, layers=1)
    config = json.loads((folder / "config.json").read_text())
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": None, "bos_token_id": None, "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config | tokens))
    weights = load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)
    # Large embeddings keep the last token distinct from all that the layer adds to it.
    for name, spread in [("model.embed_tokens.weight", 100.0), ("lm_head.weight", 0.01)]:
        weights[name] = random.normal(0, spread, (len(vocabulary), config["hidden_size"])).astype("float32")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(vocabulary[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"unk_token": "<unk>", "pad_token": "<unk>", "eos_token": "</s>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE, **names}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
