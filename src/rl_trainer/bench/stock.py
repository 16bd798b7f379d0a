"""Plain `transformers.generate` in float32, behind the two functions of `rl_trainer.verl.cpu.generate`."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from rl_trainer.bench import cpu
from rl_trainer.verl.cpu.generate import Completion, Request


def load(folder: str, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).requires_grad_(False)


def generate(model: Any, requests: Sequence[Request]) -> list[Completion]:
    """Generate a completion for each request, all with the first one's sampling parameters."""
    first, width = requests[0], max(len(request.prompt) for request in requests)
    padding = [width - len(request.prompt) for request in requests]
    sampling = {"temperature": first.temperature, "top_k": max(0, first.top_k), "top_p": first.top_p}
    model.generation_config = GenerationConfig()  # The model's own would add its end tokens and penalties.
    output = model.generate(
        torch.tensor([[0] * pad + list(each.prompt) for pad, each in zip(padding, requests, strict=True)]),
        attention_mask=torch.tensor([[0] * pad + [1] * (width - pad) for pad in padding]),
        max_new_tokens=max(request.max_tokens for request in requests),
        eos_token_id=sorted(first.stop_tokens) or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=bool(first.temperature),
        **({"do_sample": True, **sampling} if first.temperature else {}),
    )
    tokens = output.sequences[:, width:].tolist()
    log_probs = (
        model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True).tolist()
        if first.temperature
        else [[0.0] * len(row) for row in tokens]
    )
    completions = []
    for request, row, scores in zip(requests, tokens, log_probs, strict=True):
        ends = [place + 1 for place, token in enumerate(row) if token in request.stop_tokens]
        length = min([*ends, request.max_tokens])
        completions.append(Completion(row[:length], scores[:length]))
    return completions


class Engine(cpu.Engine):
    library = sys.modules[__name__]
