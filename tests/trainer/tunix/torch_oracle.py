"""Writes tiny random models, and transformers' logits for them and for one pretrained model.

Tunix's environment has no torch, so this runs in verl's: `python torch_oracle.py OUTPUT MODEL_FOLDER`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,  # Puts waves in each of the three bands.
}
GEMMA = SHAPE | {"num_hidden_layers": 6, "head_dim": 16, "sliding_window": 8}  # The sixth layer is global.
GEMMA_SCALED_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
}
CONFIGS = {
    "llama": hf.LlamaConfig(**SHAPE, rope_theta=100.0, tie_word_embeddings=True),
    "llama-3-rope": hf.LlamaConfig(**SHAPE, head_dim=16, rope_parameters=LLAMA3_ROPE),
    "llama-linear-rope": hf.LlamaConfig(**SHAPE, rope_parameters={"rope_type": "linear", "factor": 4.0}),
    "qwen2": hf.Qwen2Config(**SHAPE, rope_theta=100.0, tie_word_embeddings=True),
    "qwen3": hf.Qwen3Config(**SHAPE, head_dim=16, rope_theta=100.0),
    "gemma3": hf.Gemma3TextConfig(**GEMMA | {"num_key_value_heads": 1}, query_pre_attn_scalar=16),
    "gemma3-scaled": hf.Gemma3TextConfig(**GEMMA, query_pre_attn_scalar=8, rope_parameters=GEMMA_SCALED_ROPE),
}
CHAT = [
    {
        "role": "user",
        "content": "A crate holds 12 pears. Mina packs 7 crates and eats 3 pears. How many are left?",
    },
    {"role": "assistant", "content": "She packs 12 * 7 = 84 pears, and 84 - 3 = 81 are left.\n#### 81"},
]


def save_logits(model, tokens, file):
    np.savez(file, tokens=tokens.numpy(), logits=model.eval()(tokens).logits.numpy())


@torch.no_grad()
def main(output, folder):
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        model = hf.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # Biases and norms too, so that a missed one shows.
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(output / name)
        save_logits(model, torch.randint(config.vocab_size, (2, 40)), output / f"{name}.npz")
    (output / "pretrained").symlink_to(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = hf.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, return_tensors="pt")
    save_logits(model, chat["input_ids"], output / "pretrained.npz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
