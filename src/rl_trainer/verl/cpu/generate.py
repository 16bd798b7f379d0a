"""Batched generation with a transformers model, without the padding and copying of `model.generate`.

The model's own code runs every layer. We supply only its attention function, which keeps the KV cache.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from rl_trainer.verl.attention import is_plain_decoder, one_by_one
from rl_trainer.verl.cpu.kernels import pack, use_onednn


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    seed: int = 0
    """Each request has its own random stream, so its tokens do not depend on the rest of the batch."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Under the distribution that was sampled: after temperature, top-k and top-p."""


def load(folder: str, **options: Any) -> Any:
    """Load the model in `folder`, ready for `generate`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    if not is_plain_decoder(model) or model.config._attn_implementation != "sdpa":
        raise ValueError(
            f"The CPU rollout runs text models with plain attention, such as Llama, Qwen and Gemma; "
            f"{model.config.model_type} is not one. Use another model, or a GPU target."
        )
    AttentionInterface.register("rollout", attend)
    model.set_attn_implementation("rollout")
    return use_onednn(model).eval().requires_grad_(False)


def receive(model: Any, dtype: str) -> None:
    """Prepare new weights: any `rollout.dtype` but float32 gives the linear layers a float16 copy."""
    if dtype not in ("float32", "float"):
        pack(model)


@torch.inference_mode()
def generate(model: Any, requests: Sequence[Request]) -> list[Completion]:
    completions = [Completion() for _ in requests]
    streams = [np.random.default_rng(request.seed) for request in requests]
    cache = Cache(capacity=max(len(request.prompt) + request.max_tokens for request in requests))
    logits = prefill(model, cache, [request.prompt for request in requests])

    running = list(range(len(requests)))
    while True:
        unfinished = []
        for row, index in enumerate(running):
            request, completion = requests[index], completions[index]
            token, log_prob = sample(logits[row], request, streams[index].random())
            completion.tokens.append(token)
            completion.log_probs.append(log_prob)
            if token not in request.stop_tokens and len(completion.tokens) < request.max_tokens:
                unfinished.append(row)
        if not unfinished:
            return completions
        cache.select(unfinished)
        running = [running[row] for row in unfinished]
        logits = decode(model, cache, [completions[index].tokens[-1] for index in running])


def prefill(model: Any, cache: "Cache", prompts: list[tuple[int, ...]]) -> Tensor:
    """Return each prompt's next-token logits. They run in one row, and a shared beginning only once."""
    distinct = list(dict.fromkeys(prompts))
    cache.lengths = [len(prompt) for prompt in distinct]
    computed, source = shared_beginnings(distinct)

    def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        whole = (each[:, :, source] for each in (query, key, value))
        return cache.fill(layer, *whole, *options)[:, computed]

    logits: Tensor = model(
        input_ids=torch.tensor([token for prompt in distinct for token in prompt])[None, computed],
        position_ids=torch.cat([torch.arange(length) for length in cache.lengths])[None, computed],
        logits_to_keep=source[torch.tensor(list(accumulate(cache.lengths))) - 1],
        use_cache=False,
        attention=attention,
    ).logits
    rows = [distinct.index(prompt) for prompt in prompts]
    cache.select(rows)
    return logits[0, rows]


def shared_beginnings(prompts: list[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
    """Lay the prompts end to end. Returns the places to compute, and which of those each place equals."""
    known: dict[tuple[int, int], int] = {}
    computed: list[int] = []
    source: list[int] = []
    for prompt in prompts:
        previous = -1
        for token in prompt:
            previous = known.setdefault((previous, token), len(known))
            if previous == len(computed):
                computed.append(len(source))
            source.append(previous)
    return torch.tensor(computed), torch.tensor(source)


def decode(model: Any, cache: "Cache", tokens: list[int]) -> Tensor:
    logits: Tensor = model(
        input_ids=torch.tensor(tokens)[:, None],
        position_ids=torch.tensor(cache.lengths)[:, None],
        use_cache=False,
        attention=cache.extend(),
    ).logits
    return logits[:, 0]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **call: Any
) -> tuple[Tensor, None]:
    attention, scale, window = call["attention"], call.get("scaling"), call.get("sliding_window")
    return attention(module.layer_idx, query, key, value, scale, window), None


class Cache:
    """Each layer's keys and values as `[2, rows, heads, capacity, dim]`, written in place from the left."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, Tensor] = {}
        self.lengths: list[int] = []

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.lengths))):
            self.lengths = [self.lengths[row] for row in rows]
            for layer, states in self.layers.items():
                self.layers[layer] = states[:, rows]

    def fill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Store and attend over a row of packed prompts."""
        _, heads, _, dim = key.shape
        states = self.layers[layer] = key.new_zeros(2, len(self.lengths), heads, self.capacity, dim)
        for row, prompt in enumerate(torch.cat([key, value]).split(self.lengths, dim=2)):
            states[:, row, :, : prompt.size(2)] = prompt
        query, key, value = (packed[0].transpose(0, 1) for packed in (query, key, value))
        return one_by_one(query, key, value, self.lengths, scale, window)[None]

    def extend(self) -> Callable[..., Tensor]:
        """Add a token to each row, and return the attention function that all layers use for it."""
        rows, newest = torch.arange(len(self.lengths)), torch.tensor(self.lengths)
        self.lengths = [length + 1 for length in self.lengths]
        longest = max(self.lengths)

        @functools.cache
        def mask(window: int | None) -> Tensor:
            age = newest[:, None, None, None] - torch.arange(longest)
            return torch.where((age >= 0) & (age < (window or longest)), 0, -math.inf)

        def attention(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            count, heads, _, dim = key.shape
            keys, values = self.layers[layer].narrow(3, 0, longest).unbind()
            keys[rows, :, newest], values[rows, :, newest] = key.squeeze(2), value.squeeze(2)
            # Query heads that share a KV head go in as its tokens, so the cache is read once, uncopied.
            grouped = query.reshape(count, heads, -1, dim)
            output = F.scaled_dot_product_attention(grouped, keys, values, mask(window), scale=scale)
            return output.reshape(count, 1, -1, dim)

        return attention


def sample(logits: Tensor, request: Request, uniform: float) -> tuple[int, float]:
    """Return the token at the `uniform` quantile of the request's distribution, and its log-probability."""
    if request.temperature == 0:
        token = int(logits.argmax())
        return token, float(logits.log_softmax(0)[token])

    probabilities = (logits / request.temperature).softmax(0)
    tokens = None
    if request.top_k > 0 or request.top_p < 1:
        kept = min(request.top_k, len(logits)) if request.top_k > 0 else len(logits)
        probabilities, tokens = probabilities.topk(kept)
    cumulative = probabilities.cumsum(0, dtype=torch.float64)
    if request.top_p < 1:
        cumulative = cumulative[: int(torch.searchsorted(cumulative, request.top_p * cumulative[-1])) + 1]
    total = float(cumulative[-1])
    if math.isnan(total):
        raise FloatingPointError(
            "The policy's logits hold nan: training has diverged. Lower the learning rate."
        )
    place = int(torch.searchsorted(cumulative, uniform * total, right=True))
    return place if tokens is None else int(tokens[place]), math.log(float(probabilities[place]) / total)
