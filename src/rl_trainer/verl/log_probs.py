"""Log-probs and entropy with their gradients, a block of tokens at a time.

Only one block is ever in float32. Two functions touch a block's logits, `_measure` and `_into_gradient`.
Each is written to move few bytes eagerly, and has only operations that torch.compile can fuse.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FORWARD_BLOCK = 512
BACKWARD_BLOCK = 1024
"""Larger, as it has fewer temporaries, and each block reads and writes all of the weight's gradient."""

Product = Callable[[Tensor, Tensor], Tensor]
"""`left @ right.T`."""


@dataclass(frozen=True, kw_only=True)
class Softmax:
    """The distribution of `scale * logits`, or of `scale * cap * tanh(logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None
    compiled: bool = False

    def argument(self, logits: Tensor) -> Tensor:
        """Return the scaled and capped logits, in float32."""
        return _capped(logits, self.cap) * self._scale(logits)

    def measure(self, logits: Tensor, labels: Tensor, with_entropy: bool) -> Tensor:
        """Return for each row its label's logit and log-prob, and the entropy or 0."""
        measure = self._kernel(_measure, logits)
        measured: Tensor = measure(logits, labels[:, None], self._scale(logits), self.cap, with_entropy)
        return measured

    def backward(
        self, measured: Tensor, labels: Tensor, of_log_probs: Tensor | None, of_entropy: Tensor | None
    ) -> Callable[[Tensor, slice], Tensor]:
        """Return a function that overwrites the logits of some rows with their gradient.

        With p the probabilities, H the entropy, and g and e the gradients of the log-prob and of H,
        the argument's gradient is `-p * (g + e * (H + log p))`, plus g at the label.
        """
        logit, log_prob, entropy = measured.split(1, dim=1)
        scale, log_sum = self._scale(measured), self.argument(logit) - log_prob
        at_label = torch.zeros_like(logit) if of_log_probs is None else of_log_probs[:, None] * scale
        slope = None if of_entropy is None else -of_entropy[:, None] * scale
        constant = -at_label if slope is None else slope * entropy - at_label
        # A likely label's two terms nearly cancel, so they are added here, before any rounding to 16 bits.
        at_label = -at_label * log_prob.expm1()
        if slope is not None:
            at_label += slope * log_prob.exp() * (entropy + log_prob)
        if self.cap:
            at_label *= _slope_of_cap(logit, self.cap)
        shift = -log_sum

        def overwrite(logits: Tensor, rows: slice) -> Tensor:
            terms = shift[rows], constant[rows], None if slope is None else slope[rows]
            self._kernel(_into_gradient, logits)(logits, scale, self.cap, *terms)
            return logits.scatter_(1, labels[rows, None], at_label[rows].to(logits.dtype))

        return overwrite

    def _scale(self, like: Tensor) -> Tensor:
        """Return the scale with a dimension, so that one kernel both scales and widens 16-bit logits."""
        return torch.full((1,), self.scale, dtype=torch.float32, device=like.device)

    def _kernel(self, function: Any, logits: Tensor) -> Any:
        is_general = len(logits) > 1  # torch would compile again for a single row.
        return _compiled(function) if self.compiled and is_general else function


def of_logits(logits: Tensor, labels: Tensor, softmax: Softmax, *, overwrite: bool) -> Tensor:
    """Return each label's log-prob. Only the logits are kept, and `overwrite` makes them their gradient."""
    flat = _OfLogits.apply(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), softmax, overwrite)
    log_probs: Tensor = flat.view(labels.shape)
    return log_probs


def of_hidden(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    *,
    with_entropy: bool,
    product: Product | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return each label's log-prob under `hidden @ weight.T + bias`, and the entropy. It keeps no logits."""
    log_probs, entropy = _OfHidden.apply(hidden, weight, bias, labels, softmax, with_entropy, product)
    return log_probs, entropy if with_entropy else None


class _OfLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, softmax: Softmax, overwrite: bool) -> Tensor:
        blocks = _blocks(len(labels), FORWARD_BLOCK)
        measured = torch.cat([softmax.measure(logits[at].detach(), labels[at], False) for at in blocks])
        ctx.save_for_backward(logits, labels, measured)
        ctx.softmax, ctx.overwrite = softmax, overwrite
        return measured[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, measured = ctx.saved_tensors
        gradient = logits.detach() if ctx.overwrite else logits.clone()
        into_gradient = ctx.softmax.backward(measured, labels, of_log_probs, None)
        for rows in _blocks(len(labels), BACKWARD_BLOCK):
            into_gradient(gradient[rows].detach(), rows)
        return gradient, None, None, None


class _OfHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        softmax: Softmax,
        with_entropy: bool,
        product: Product | None,
    ) -> tuple[Tensor, Tensor]:
        measured = torch.cat(
            [
                softmax.measure(_logits(hidden[rows], weight, bias, product), labels[rows], with_entropy)
                for rows in _blocks(len(labels), FORWARD_BLOCK)
            ]
        )
        ctx.set_materialize_grads(False)  # An entropy that is only reported then costs nothing more.
        ctx.save_for_backward(hidden, weight, bias, labels, measured)
        ctx.softmax, ctx.product = softmax, product
        return measured[:, 1].clone(), measured[:, 2].clone()

    @staticmethod
    def backward(
        ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, measured = ctx.saved_tensors
        product, (trains_hidden, trains_weight, trains_bias) = ctx.product, ctx.needs_input_grad[:3]
        of_hidden = torch.empty_like(hidden) if trains_hidden else None
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if trains_bias else None
        of_weight = None
        into_gradient = ctx.softmax.backward(measured, labels, of_log_probs, of_entropy)
        for rows in _blocks(len(labels), BACKWARD_BLOCK):
            gradient = into_gradient(_logits(hidden[rows], weight, bias, product), rows)
            if of_hidden is not None:
                of_hidden[rows] = product(gradient, weight.T) if product else gradient @ weight
            if trains_weight:
                of_weight = _add_product(of_weight, gradient.T, hidden[rows], product)
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=torch.float32)
            del gradient  # Before the next block's is made.
        return of_hidden, of_weight, of_bias, None, None, None, None


def _blocks(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, max(1, rows), size))


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, product: Product | None) -> Tensor:
    if product is None:
        return torch.nn.functional.linear(hidden, weight, bias)
    return product(hidden, weight) if bias is None else product(hidden, weight).add_(bias)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, product: Product | None) -> Tensor:
    """Add `left @ right` to `total` in place, and return it."""
    if product is None:
        return left @ right if total is None else total.addmm_(left, right)
    return product(left, right.T) if total is None else total.add_(product(left, right.T))


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return (logits.float() / cap).tanh_().mul_(cap) if cap else logits


def _slope_of_cap(logits: Tensor, cap: float) -> Tensor:
    return (logits.float() / cap).tanh_().square_().neg_().add_(1)


def _measure(logits: Tensor, labels: Tensor, scale: Tensor, cap: float | None, with_entropy: bool) -> Tensor:
    log_p = (_capped(logits, cap) * scale).log_softmax(1)
    log_prob = log_p.gather(1, labels)
    entropy = -log_p.exp().mul_(log_p).sum(1, keepdim=True) if with_entropy else torch.zeros_like(log_prob)
    return torch.cat([logits.gather(1, labels).float(), log_prob, entropy], 1)


def _into_gradient(
    logits: Tensor, scale: Tensor, cap: float | None, shift: Tensor, constant: Tensor, slope: Tensor | None
) -> None:
    """Overwrite the logits with `p * (constant + slope * log p)`, times the cap's slope."""
    log_p = torch.addcmul(shift, _capped(logits, cap), scale)
    if slope is None and not cap:
        torch.mul(log_p.exp_(), constant, out=logits)
        return
    factor = constant if slope is None else torch.addcmul(constant, log_p, slope)
    if cap:
        factor = _slope_of_cap(logits, cap).mul_(factor)
    logits.copy_(factor.mul_(log_p.exp_()))  # With `out`, a CPU would make a third float32 block.
