"""Everything that the trace does otherwise than training, each with the sentence that users are shown."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights
from verl.utils import torch_functional
from verl.workers import engine_workers
from verl.workers.engine.fsdp import transformer_impl

ALWAYS = (
    "Floating-point tensors have no values and read as 1; a kernel's own workspace is not seen.",
    "Collectives move nothing, and the figures are the first rank's.",
    "from_pretrained builds the model from its shape, with no weights or tokenizer.",
    "The batch is two of the fullest micro-batches that the settings allow, after a step on zero gradients.",
    "vLLM does not run: its weights are counted from the model's, and it takes its whole share.",
)
ROWS = 64


@contextmanager
def installed() -> Iterator[set[str]]:
    """Yields the sentences of the substitutes that come to be used."""
    used: set[str] = set()
    log_probs = torch_functional.logprobs_from_logits_v2

    def log_probs_in_blocks(logits: Tensor, labels: Tensor) -> Tensor:
        rows = max(size for size in range(1, ROWS + 1) if len(logits) % size == 0)
        if logits.dim() != 2 or rows == 1:
            return log_probs(logits, labels)
        used.add(f"verl's loop over log-probs takes up to {ROWS} tokens at a time, not one.")
        return log_probs(logits.unflatten(0, (-1, rows)), labels.unflatten(0, (-1, rows))).flatten()

    def compiled(function: Any, **_: Any) -> Any:
        def entropy(logits: Tensor, **_: Any) -> Tensor:
            used.add("The compiled entropy is one reduction, with no temporary of the logits' size.")
            return Reduction.apply(logits)

        is_entropy = function.__name__.startswith("entropy_from_logits")
        return entropy if is_entropy else function

    def from_config(cls: Any, /, *_: Any, config: Any, **options: Any) -> Any:
        with no_init_weights():
            model = cls.from_config(config, dtype=options.get("dtype") or options["torch_dtype"])
        model.tie_weights()
        return model

    loaders = (transformers.AutoModelForCausalLM, transformers.AutoModelForTokenClassification)
    replacements = [
        (torch_functional, "logprobs_from_logits_v2", log_probs_in_blocks),
        (torch, "compile", compiled),
        *((loader, "from_pretrained", classmethod(from_config)) for loader in loaders),
        # These look at the machine, or serve only checkpoints and metrics.
        (engine_workers, "set_numa_affinity", lambda: None),
        (engine_workers, "aggressive_empty_cache", lambda **_: None),
        (engine_workers, "FlopsCounter", lambda _config: None),
        (transformer_impl, "FSDPCheckpointManager", lambda **_: None),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield used


class Reduction(torch.autograd.Function):
    """What torch.compile makes of a sum over the vocabulary: it keeps its input and recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])
