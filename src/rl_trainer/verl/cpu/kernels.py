"""Linear layers on oneDNN, which torch ships but does not use for float32.

torch's default, MKL, takes a slow path on AMD processors, and on any processor for the few rows of a decoding
step. oneDNN is as quick on the weights as they lie as on a packed copy, so the rollout needs no copy.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_FEW_ROWS = 4


def use_onednn(model: Any) -> Any:
    if torch.backends.mkldnn.is_available() and platform.machine() == "x86_64":
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
    return model


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        output: Tensor = (Product.apply if torch.is_grad_enabled() else product)(input, self.weight)
        return output if self.bias is None else output + self.bias


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    if left.numel() <= _FEW_ROWS * left.size(-1):  # This way round, MKL streams the weights uncopied.
        return (right @ left.reshape(-1, left.size(-1)).T).T.contiguous().view(*left.shape[:-1], -1)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, None, "none", [], "")
    return output


class Product(torch.autograd.Function):
    """`product` with its gradients, which are two more products."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.flatten(0, -2).T, rows.flatten(0, -2).T) if for_weight else None,
        )
