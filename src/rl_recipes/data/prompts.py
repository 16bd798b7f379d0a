"""Prompts as the model will see them: in its chat template, and counted in its tokens."""

import functools
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from rl_recipes.data.examples import Example


def token_counts(examples: Sequence[Example], model_folder: Path) -> list[int] | None:
    """None if the folder has no tokenizer.json, or no chat template that renders these prompts."""
    try:
        tokenizer = _tokenizer((model_folder / "tokenizer.json").read_bytes())
        render = template(model_folder)
        texts = [render(example.prompt) for example in examples]
    except Exception:  # Both tokenizers and templates raise plain exceptions; the caller warns.
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return [len(encoding) for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


@functools.lru_cache(maxsize=1)
def _tokenizer(description: bytes) -> Any:
    """A run counts twice, before and after its downloads, and parsing is most of the time."""
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(description)


def word_counts(examples: Sequence[Example]) -> list[int]:
    """A floor for the token counts: no tokenizer in use merges across spaces."""
    return [sum(len(str(turn["content"]).split()) for turn in example.prompt) for example in examples]


def template(folder: Path) -> Callable[[list[dict[str, Any]]], str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    own_file = folder / "chat_template.jinja"
    source = own_file.read_text(encoding="utf-8") if own_file.exists() else config["chat_template"]
    if isinstance(source, list):
        source = next(entry["template"] for entry in source if entry["name"] == "default")
    # The options and helpers that transformers gives a chat template.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals.update(raise_exception=_raise, strftime_now=datetime.now().strftime)
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    compiled = jinja.from_string(source)
    return lambda messages: compiled.render(messages=messages, add_generation_prompt=True, **special)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
