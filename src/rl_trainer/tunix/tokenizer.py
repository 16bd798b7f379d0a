"""The model's tokenizer, in the form that Tunix's sampler takes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from rl_trainer.tunix import ConfigurationError, Hparams

# Tunix builds every mask by comparing with the pad id. A real token there would vanish from prompts and
# from the loss: for SmolLM2 and Llama, the one that ends each turn. No text has -1, and it indexes safely.
PAD_ID = -1


@dataclass(frozen=True)
class Tokenizer:
    hf: Any
    end_ids: tuple[int, ...]

    def prompt(self, messages: list[dict[str, str]]) -> str:
        return str(self.hf.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def encode(self, text: str) -> list[int]:
        return list(self.hf.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        """The text that the reward function sees: as in verl, without special tokens."""
        ids = ids[:-1] if ids and ids[-1] in self.end_ids else ids
        return str(self.hf.decode(ids, skip_special_tokens=True))

    def bos_id(self) -> None:
        """None, or the sampler would prepend it. The chat template writes it where the model wants one."""

    def eos_id(self) -> int:
        return self.end_ids[0]

    def pad_id(self) -> int:
        return PAD_ID


def load_tokenizer(model_folder: Path, hparams: Hparams) -> Tokenizer:
    source = hparams["tokenizer_config"]["tokenizer_path"] or model_folder.resolve()
    fix = "Set tokenizer_config.tokenizer_path to the folder or hub id of the model's chat tokenizer."
    try:
        hf: Any = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"Cannot load a tokenizer from {source}. {fix} The cause: {error}") from None
    if not hf.chat_template:
        raise ConfigurationError(f"The tokenizer in {source} has no chat template. {fix}")

    end_ids = hparams["rollout_config"]["eos_tokens"] or _end_ids(model_folder, hf.eos_token_id)
    if not end_ids:
        raise ConfigurationError(
            "Neither the model nor its tokenizer names an end token. Set rollout_config.eos_tokens."
        )
    return Tokenizer(hf, tuple(end_ids))


def _end_ids(model_folder: Path, tokenizer_end: int | None) -> list[int]:
    """Gemma ends a turn with <end_of_turn>, which only the model's own files list as an end token."""
    ids = [tokenizer_end]
    for file in (model_folder / "generation_config.json", model_folder / "config.json"):
        if file.exists():
            listed = json.loads(file.read_text(encoding="utf-8")).get("eos_token_id")
            ids += listed if isinstance(listed, list) else [listed]
    return sorted({token for token in ids if token is not None})
