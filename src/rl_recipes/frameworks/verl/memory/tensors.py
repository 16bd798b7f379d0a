"""The sizes of a decoder's tensors, as transformers and verl make them."""

from dataclasses import dataclass

from rl_recipes.estimates.usage import BFLOAT16, FLOAT32
from rl_recipes.frameworks.verl.memory.setup import FsdpModel, MicroBatch, Setup
from rl_recipes.inputs.models import Shape

FORWARD_BLOCK, BACKWARD_BLOCK = 512, 1024
"""The tokens whose logits are in float32 at once, as in `rl_trainer.verl.log_probs`."""

# Bytes for each logit in verl's entropy where it is not compiled. Autocast takes its softmax in float32.
_ENTROPY_FORWARD = 2 * FLOAT32  # The softmax, and its product with the logits.
_ENTROPY_SAVED = BFLOAT16 + 2 * FLOAT32  # The logits, their float32 copy and the softmax.
_ENTROPY_BACKWARD = 4 * FLOAT32  # Autograd's temporaries. Their number is the one that matches the traces.
_CHUNK_COPY = FLOAT32  # What taking the entropy in chunks adds to either pass, for the logits of one chunk.


@dataclass(frozen=True)
class Norms:
    """Where a model family has RMS norms, and in which precision it applies their weights."""

    per_layer: int = 2
    on_heads: bool = False
    in_float32: bool = False


NORMS = {
    "qwen3": Norms(on_heads=True),
    "gemma": Norms(in_float32=True),
    "gemma2": Norms(per_layer=4, in_float32=True),
    "gemma3_text": Norms(per_layer=4, on_heads=True, in_float32=True),
}


def layer_matrices(shape: Shape) -> dict[str, tuple[int, int]]:
    """Return the two sides of each weight matrix in one layer."""
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return {
        **dict.fromkeys(["q_proj", "o_proj"], (hidden, queries)),
        **dict.fromkeys(["k_proj", "v_proj"], (hidden, keys)),
        **dict.fromkeys(["gate_proj", "up_proj", "down_proj"], (hidden, shape.intermediate)),
    }


def adapter_parameters(shape: Shape, model: FsdpModel) -> int:
    """Count one layer's LoRA parameters. A pattern for `target_modules` is taken to match every matrix."""
    targets, matrices = model.lora_targets, layer_matrices(shape)
    adapted = [sides for name, sides in matrices.items() if isinstance(targets, str) or name in targets]
    return model.lora_rank * sum(map(sum, adapted))


def saved_per_token(shape: Shape, model: FsdpModel) -> float:
    """Return the bytes that one layer's forward pass keeps for its backward pass, for each token."""
    norms, compute = NORMS.get(shape.family, Norms()), model.compute_bytes
    query_and_key = (shape.heads + shape.kv_heads) * shape.head_dim
    normalised = norms.per_layer * shape.hidden + norms.on_heads * query_and_key
    # A norm keeps its input in float32, and the normalised value too if its weight is trained.
    for_norm_weight = 0 if model.lora_rank else FLOAT32 if norms.in_float32 else compute
    block_inputs = 2 * shape.hidden  # Of the attention and of the MLP.
    attention = 4 * shape.heads * shape.head_dim  # Query, output, and key and value repeated for each head.
    mlp = 4 * shape.intermediate  # Gate, activation, up, and their product.
    adapters = len(layer_matrices(shape)) * model.lora_rank
    return normalised * (FLOAT32 + for_norm_weight) + compute * (block_inputs + attention + mlp + adapters)


def inference_width(shape: Shape, *, has_lora: bool = False, tensor_parallel: int = 1) -> float:
    """Count the values that a token has alive in a pass with no gradients. Its peak is in the MLP."""
    mlp = (3 + has_lora) * shape.intermediate  # Activation, up, their product, and an adapter's output.
    residuals = 4 * shape.hidden  # The embedding, the layer's input, the residual and its normalised copy.
    return mlp / tensor_parallel + residuals


def logit_bytes(setup: Setup, model: FsdpModel, batch: MicroBatch, *, training: bool) -> float:
    """Return the peak bytes of turning hidden states into log-probs and, in training, of the way back."""
    if model.is_critic:
        return 0
    shape, compute, tokens = setup.shape, model.compute_bytes, batch.tokens
    if model.chunked_head:
        return _block_bytes(shape, batch.response_tokens, compute, training=training, entropy=batch.entropy)
    count = tokens * shape.vocab
    block = _block_bytes(shape, tokens, 0, training=training, entropy=False)
    logits = compute * (1 + setup.rollout.scales_logits)  # Dividing by a temperature makes a copy.
    # A compiled entropy leaves no temporaries. verl compiles or chunks it only for packed batches.
    is_eager = batch.entropy and not (model.packed and model.compiled_entropy)
    chunk = min(tokens, model.entropy_chunk) if model.entropy_chunk and model.packed else None

    def entropy_temporaries(per_logit: int) -> float:
        return (per_logit + _CHUNK_COPY) * chunk / tokens if chunk else per_logit

    if not training:
        entropy = entropy_temporaries(_ENTROPY_FORWARD) if is_eager else 0
        packed_copy = 0 if model.packed else compute
        return count * logits + max(count * entropy, count * packed_copy + block)
    if is_eager:
        return count * (_ENTROPY_SAVED + entropy_temporaries(_ENTROPY_BACKWARD))
    if batch.entropy or not model.packed:
        return count * 3 * compute  # The logits and two gradients, or their two copies in packing.
    return count * logits + block  # The logits become their own gradient.


def _block_bytes(shape: Shape, tokens: float, per_logit: int, *, training: bool, entropy: bool) -> float:
    """Return the bytes of a block's float32 temporaries, and of its own logits unless `per_logit` is 0."""
    forward_copies = 2  # The scaled logits, and their log-softmax.
    soft_cap_copies = 2 if shape.family == "gemma2" and per_logit else 0  # For the slope of the cap.
    backward_copies = 1 + entropy + soft_cap_copies  # The log-softmax, and the factor of an entropy.
    forward = min(tokens, FORWARD_BLOCK) * (per_logit + forward_copies * FLOAT32)
    backward = min(tokens, BACKWARD_BLOCK) * (per_logit + backward_copies * FLOAT32)
    return shape.vocab * max(forward, backward * training)
