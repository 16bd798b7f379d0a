"""The sizes of a decoder's tensors, as transformers and verl make them. Activations are bytes a token."""

from dataclasses import dataclass

from rl_recipes.frameworks.verl.memory.setup import Setup, Trained, Work
from rl_recipes.models import Shape

HEAD_CHUNK = 512
"""The tokens whose logits exist at once under `use_fused_kernels`."""


@dataclass(frozen=True)
class Norms:
    """How a family normalises."""

    in_layer: int = 2
    on_heads: bool = False
    in_float32: bool = False
    """Whether the weight is applied before the cast back, so that both saved copies are float32."""


NORMS = {
    "qwen3": Norms(on_heads=True),
    "gemma": Norms(in_float32=True),
    "gemma2": Norms(4, in_float32=True),
    "gemma3_text": Norms(4, on_heads=True, in_float32=True),
}


def matrices(shape: Shape) -> dict[str, tuple[int, int]]:
    """One layer's."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return {
        **dict.fromkeys(["q_proj", "o_proj"], (hidden, queries)),
        **dict.fromkeys(["k_proj", "v_proj"], (hidden, keys)),
        **dict.fromkeys(["gate_proj", "up_proj", "down_proj"], (hidden, shape.intermediate)),
    }


def adapter_parameters(shape: Shape, model: Trained) -> int:
    """One layer's. A pattern for `target_modules` is taken to match every matrix."""
    targets = model.lora_targets
    adapted = [
        sides for name, sides in matrices(shape).items() if isinstance(targets, str) or name in targets
    ]
    return model.lora_rank * sum(map(sum, adapted))


def saved_by_layer(shape: Shape, model: Trained) -> float:
    """What one layer's forward pass keeps for its backward pass."""
    norms, size = NORMS.get(shape.family, Norms()), model.compute
    normalised = (
        norms.in_layer * shape.hidden + norms.on_heads * (shape.heads + shape.kv_heads) * shape.head_dim
    )
    for_weight = 0 if model.lora_rank else 4 if norms.in_float32 else size
    attention = 4 * shape.heads * shape.head_dim  # Query, output, and key and value repeated for each head.
    mlp = 4 * shape.intermediate  # Gate, activation, up, and their product.
    return normalised * (4 + for_weight) + size * (2 * shape.hidden + attention + mlp + 7 * model.lora_rank)


def inference_in_layer(shape: Shape, model: Trained) -> float:
    """With no gradients, the fullest moment is in the MLP."""
    return model.compute * ((4 if model.lora_rank else 3) * shape.intermediate + 4 * shape.hidden)


def logits(setup: Setup, model: Trained, work: Work, *, training: bool) -> float:
    """Bytes at the fullest moment of turning hidden states into log-probs, or of undoing that."""
    if model.is_critic:
        return 0
    vocab, size = setup.shape.vocab, model.compute
    if model.chunked_head:
        copies = 3 if not training else 7 if work.entropy else 5
        return min(work.tokens, HEAD_CHUNK) * vocab * 4 * copies
    whole = size * (1 + setup.rollout.scales_logits)
    repacked = 0 if model.packed else size
    # Autocast takes a softmax in float32. Compiled, it leaves no temporaries; verl compiles it if packed.
    eager = work.entropy and not (model.packed and model.compiled_entropy)
    chunk = min(work.tokens, model.entropy_chunk) if model.entropy_chunk and model.packed else None
    if not training:
        entropy = 0 if not eager else 12 * chunk / work.tokens if chunk else 8
        return work.tokens * vocab * (whole + max(entropy, repacked))
    if eager:
        return work.tokens * vocab * (14 + 16 * chunk / work.tokens if chunk else 26)
    return work.tokens * vocab * (whole + repacked + (4 if size == 2 else 8))
