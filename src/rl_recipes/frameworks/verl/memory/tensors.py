"""The sizes of a decoder's tensors, as transformers and verl make them. Activations are bytes a token."""

from dataclasses import dataclass

from rl_recipes.frameworks.verl.memory.setup import Setup, Trained, Work
from rl_recipes.inputs.models import Shape

FORWARD_BLOCK, BACKWARD_BLOCK = 512, 1024
"""The tokens whose logits are in float32 at once, as in `rl_trainer.verl.log_probs`."""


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
        return _block(setup, work.scored, size, training=training, entropy=work.entropy)
    block = _block(setup, work.tokens, 0, training=training, entropy=False)
    whole = size * (1 + setup.rollout.scales_logits)
    repacked = 0 if model.packed else size
    # Autocast takes a softmax in float32. Compiled, it leaves no temporaries; verl compiles it if packed.
    eager = work.entropy and not (model.packed and model.compiled_entropy)
    chunk = min(work.tokens, model.entropy_chunk) if model.entropy_chunk and model.packed else None
    if not training:
        entropy = 0 if not eager else 12 * chunk / work.tokens if chunk else 8
        temporary = max(work.tokens * vocab * entropy, work.tokens * vocab * repacked + block)
        return work.tokens * vocab * whole + temporary
    if eager:
        return work.tokens * vocab * (10 + 20 * chunk / work.tokens if chunk else 26)
    if work.entropy or not model.packed:
        return work.tokens * vocab * 3 * size  # The logits and two gradients, or their copies in packing.
    return work.tokens * vocab * whole + block  # The logits become their own gradient.


def _block(setup: Setup, tokens: float, size: int, *, training: bool, entropy: bool) -> float:
    """Bytes for one block of logits, of `size` bytes each, and its float32 temporaries, if not compiled."""
    forward = min(tokens, FORWARD_BLOCK) * (size + 2 * 4)  # The scaled logits, and their log-softmax.
    # The log-softmax, and the factor that an entropy gives it. The slope of Gemma 2's cap takes two more.
    temporaries = 1 + entropy + 2 * (setup.shape.family == "gemma2" and size > 0)
    backward = min(tokens, BACKWARD_BLOCK) * (size + temporaries * 4)
    return setup.shape.vocab * max(forward, backward * training)
