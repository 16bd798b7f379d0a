"""Which model a run trains, and the facts about its architecture that checks need."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_recipes import formats
from rl_recipes.base.documents import expanded
from rl_recipes.base.problems import refusal
from rl_recipes.formats import Count, Text
from rl_recipes.inputs import hub


@dataclass(frozen=True)
class Shape:
    """A model's architecture, as its config.json gives it."""

    family: Text
    """Give model_type from the model's config.json."""
    layers: Count
    hidden: Count
    intermediate: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    vocab: Count
    tied_embeddings: bool
    max_positions: Count
    sliding_window: Count | None = None
    experts: Count | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Shape | None":
        """Read the shape from a model's config. Return None if that lacks a decoder's usual fields."""
        try:
            text = {**config, **(config.get("text_config") or {})}
            heads = text["num_attention_heads"]
            sizes = {
                "layers": text["num_hidden_layers"],
                "hidden": text["hidden_size"],
                "intermediate": text["intermediate_size"],
                "heads": heads,
                "kv_heads": text.get("num_key_value_heads") or heads,
                "head_dim": text.get("head_dim") or text["hidden_size"] // heads,
                "vocab": text["vocab_size"],
                "max_positions": text["max_position_embeddings"],
            }
        except (KeyError, TypeError, ZeroDivisionError):
            return None
        if not all(isinstance(size, int) and size > 0 for size in sizes.values()):
            return None
        family = str(config.get("model_type", "unknown"))
        return cls(
            family=family,
            tied_embeddings=bool(text.get("tie_word_embeddings", family.startswith("gemma"))),
            sliding_window=text.get("sliding_window") if text.get("use_sliding_window", True) else None,
            experts=text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts"),
            **sizes,
        )

    def to_config(self) -> dict[str, Any]:
        """Return the sizes under their names in config.json, from which a model can be built offline."""
        return {
            "model_type": self.family,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied_embeddings,
        }

    @property
    def parameters(self) -> int:
        """Count the weights in the matrices. Norms and biases add well under 1%."""
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        embeddings = self.vocab * self.hidden * (1 if self.tied_embeddings else 2)
        return self.layers * (attention + 3 * self.hidden * self.intermediate) + embeddings


# Popular models, so that `--model` with one of them is checked offline. From their public config.json files.
KNOWN_SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": Shape("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True, 32768),
    "Qwen/Qwen2.5-1.5B-Instruct": Shape("qwen2", 28, 1536, 8960, 12, 2, 128, 151936, True, 32768),
    "Qwen/Qwen2.5-3B-Instruct": Shape("qwen2", 36, 2048, 11008, 16, 2, 128, 151936, True, 32768),
    "Qwen/Qwen2.5-7B-Instruct": Shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False, 32768),
    "Qwen/Qwen2.5-14B-Instruct": Shape("qwen2", 48, 5120, 13824, 40, 8, 128, 152064, False, 32768),
    "Qwen/Qwen3-0.6B": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True, 40960),
    "Qwen/Qwen3-4B": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, True, 40960),
    "Qwen/Qwen3-8B": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False, 40960),
    "meta-llama/Llama-3.1-8B-Instruct": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, False, 131072),
    "google/gemma-3-270m-it": Shape("gemma3_text", 18, 640, 2048, 4, 1, 256, 262144, True, 32768, 512),
    "google/gemma-3-1b-it": Shape("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262144, True, 32768, 512),
}
_GATED_PUBLISHERS = ("google/gemma", "meta-llama/")


@dataclass(frozen=True)
class Model:
    id: str
    """A hub id, or the absolute path of a folder."""
    revision: str | None = None
    shape: Shape | None = None
    gated: bool = False

    @property
    def folder(self) -> Path | None:
        return Path(self.id) if self.id.startswith("/") else None

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


def parse(reference: str, base: Path, origin: str | None = None) -> Model:
    """Read `ID[@REV]`, or the path of a folder, which is relative to `base`."""
    folder = base / expanded(reference)
    if reference and folder.is_dir():
        return Model(str(folder.resolve()))
    if not (found := re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", reference)):
        message = f"{reference!r} is neither a folder nor a Hugging Face id."
        fix = "Name a folder that holds config.json, or an id such as Qwen/Qwen2.5-0.5B-Instruct."
        raise refusal("model", message, fix, origin)
    return Model(found[1], found[2], gated=reference.startswith(_GATED_PUBLISHERS))


def with_shape(model: Model) -> Model:
    """Add the shape from the first source that has it. It stays None if the config is out of reach."""
    if model.shape:
        require_shape(model, KNOWN_SHAPES.get(model.id))
        return model
    if model.folder:
        return replace(model, shape=shape_in(model.folder))
    if model.id in KNOWN_SHAPES:
        return replace(model, shape=KNOWN_SHAPES[model.id])
    config = hub.model_config(model.id, model.revision)
    return replace(model, shape=Shape.from_config(config) if config else None)


def require_shape(model: Model, actual: Shape | None) -> None:
    """Refuse a recipe's `shape` that is not the model's, as when only its `id` was edited."""
    if not (model.shape and actual):
        return
    for size in ("layers", "hidden", "intermediate", "heads", "kv_heads", "vocab"):
        if (declared := getattr(model.shape, size)) != getattr(actual, size):
            message = f"The recipe gives {size}: {declared}, and {model.id} has {getattr(actual, size)}."
            fix = "Correct `shape` and `revision` in recipe.yaml, or remove them."
            raise refusal("model.shape", message, fix)


def shape_in(folder: Path) -> Shape | None:
    fix = "Name a model folder in Hugging Face's format."
    return Shape.from_config(formats.read_json(folder / "config.json", fix))
