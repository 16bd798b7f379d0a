"""The chunked head: a language model's log-probs for the tokens that are scored, without its whole logits.

The model's own `forward` runs, and the log-probs are computed inside the call of its output layer. That is
the only time at which FSDP has an untied layer's weight gathered. In place of logits the model gets back a
ramp of numbers, and what it makes of those shows whether it does anything to its logits that we did not.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from verl.models.transformers.dense_common import CausalLMOutputForPPO

from rl_trainer.verl import log_probs
from rl_trainer.verl.cpu import kernels
from rl_trainer.verl.log_probs import Softmax

BACKENDS = ("torch", "triton", "liger")
_KEY = "actor_rollout_ref.model"
_UNCHUNKED = f"Set {_KEY}.use_fused_kernels=false."

Scores = tuple[Tensor, Tensor | None]
"""Log-probs, and the entropy if it was asked for."""


def use_chunked_head(model: Any, backend: str, *, compiled: bool) -> None:
    """Let `model` take `scored`, the places in `shift_labels` whose log-probs are wanted. The rest are 0."""
    if backend not in BACKENDS:
        raise ValueError(f"{_KEY}.fused_kernel_options.impl_backend is {backend!r}, not one of {BACKENDS}.")
    own_forward, softmax = model.forward, _softmax_of(model.config.get_text_config(), compiled)

    @functools.wraps(own_forward)
    def forward(*args: Any, scored: Tensor | None = None, **inputs: Any) -> Any:
        if scored is None:
            return own_forward(*args, **inputs)
        labels, with_entropy = inputs.pop("shift_labels"), inputs.pop("with_entropy")
        tempered = replace(softmax, scale=softmax.scale / max(inputs.pop("temperature"), 1e-8))
        layer = model.get_output_embeddings()
        linear = _plain_linear(layer, model)

        def score(hidden: Tensor) -> Scores:
            rows = hidden.reshape(labels.numel(), hidden.size(-1)).index_select(0, scored)
            return _scores(backend, linear, rows, labels.flatten()[scored], tempered, with_entropy)

        ramp = torch.linspace(-100, 100, linear.out_features, device=labels.device)[None, None]
        with _scoring(layer, linear, score, ramp) as calls:
            logits = own_forward(*args, **inputs).logits
        if len(calls) != 1 or not _is_close(logits, softmax.argument(ramp)):
            raise ValueError(
                f"A {model.config.model_type} model changes its logits in a way that the chunked head "
                f"does not know. {_UNCHUNKED}"
            )
        of_labels, entropy = (
            each if each is None else _scatter_to_labels(each, scored, labels) for each in calls[0]
        )
        return CausalLMOutputForPPO(log_probs=of_labels, entropy=entropy)

    model.forward = forward  # On the instance, as the CPU rollout's model shares the class.


def _softmax_of(config: Any, compiled: bool) -> Softmax:
    """Return the model's softmax. Cohere multiplies its logits, Granite divides, and Gemma 2 caps them."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return Softmax(scale=scale, cap=getattr(config, "final_logit_softcapping", None), compiled=compiled)


def _plain_linear(layer: Any, model: Any) -> nn.Linear:
    linear = getattr(layer, "_fsdp_wrapped_module", layer)  # FSDP1 wraps it under a policy by size.
    if not isinstance(linear, nn.Linear) or type(linear).forward not in (
        nn.Linear.forward,
        kernels.Linear.forward,
    ):
        raise ValueError(
            f"The output layer of this {model.config.model_type} model has an adapter, or is otherwise more "
            f"than a linear layer, which the chunked head would leave out. {_UNCHUNKED}"
        )
    return linear


@contextmanager
def _scoring(
    layer: nn.Module, linear: Any, score: Callable[[Tensor], Scores], ramp: Tensor
) -> Iterator[list[Scores]]:
    """Have the output layer run `score`, and hand the model `ramp`. Yields the scores of each call."""
    calls: list[Scores] = []

    def swap(_layer: nn.Module, _inputs: Any, scores: Scores) -> Tensor:
        calls.append(scores)
        return ramp.clone()

    linear.forward = score
    try:
        # The last hook, so FSDP's has seen the scores, and gathers the weight again for their gradient.
        with layer.register_forward_hook(swap):
            yield calls
    finally:
        del linear.forward


def _scores(
    backend: str, linear: nn.Linear, hidden: Tensor, labels: Tensor, softmax: Softmax, with_entropy: bool
) -> Scores:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype
    hidden, weight = hidden.to(dtype), linear.weight.to(dtype)
    bias = None if linear.bias is None else linear.bias.to(dtype)
    if backend == "torch":
        product = kernels.product if isinstance(linear, kernels.Linear) and dtype == torch.float32 else None
        return log_probs.of_hidden(
            hidden, weight, bias, labels, softmax, with_entropy=with_entropy, product=product
        )
    if bias is not None or softmax.cap:
        raise ValueError(
            f"verl's {backend} head leaves out this model's {'cap' if bias is None else 'bias'} on its "
            f"logits. Set {_KEY}.fused_kernel_options.impl_backend=torch."
        )
    of_labels, entropy = _verls_head(backend)(hidden, weight, labels, 1 / softmax.scale)
    return of_labels, entropy if with_entropy else None


def _verls_head(backend: str) -> Any:
    if backend == "triton":
        from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

        return lambda *arguments: linear_cross_entropy(*arguments, "none")
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return FusedLinearForPPO(impl_backend=backend)


def _is_close(logits: Tensor, expected: Tensor) -> bool:
    return logits.shape == expected.shape and torch.allclose(logits.float(), expected, rtol=1e-4, atol=1e-4)


def _scatter_to_labels(scores: Tensor, scored: Tensor, labels: Tensor) -> Tensor:
    return scores.new_zeros(labels.numel()).scatter(0, scored, scores).view(labels.shape)
