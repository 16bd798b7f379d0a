"""Linear layers on two libraries that torch ships but does not use for float32.

torch's default, MKL, takes a slow path on AMD processors, and oneDNN does not. A decoding step is bound by
reading the weights. FBGEMM reads a float16 copy, half the bytes, and still multiplies in float32.
"""

import platform
from concurrent.futures import ThreadPoolExecutor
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


def pack(model: Any) -> None:
    """Give each of our layers a float16 copy of its present weights, to use until `unpack`. For inference."""
    unpack(model)
    if torch.backends.quantized.engine in ("x86", "fbgemm"):
        layers = sorted(filter(_fits_float16, _layers(model)), key=lambda layer: -layer.weight.numel())
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # FBGEMM packs a matrix on one.
            list(threads.map(Linear.pack, layers))


def unpack(model: Any) -> None:
    for layer in _layers(model):
        layer.packed = None


def _fits_float16(layer: "Linear") -> bool:
    """Return whether the weights fit float16. FBGEMM clamps even NaN, which would hide a divergence."""
    return all(abs(end) <= torch.finfo(torch.float16).max for end in layer.weight.aminmax())


def _layers(model: Any) -> list["Linear"]:
    return [module for module in model.modules() if isinstance(module, Linear)]


class Linear(nn.Linear):
    packed: Any = None

    def pack(self) -> None:
        self.packed = torch.ops.quantized.linear_prepack_fp16(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor
        if self.packed is not None:
            output = torch.ops.quantized.linear_dynamic_fp16.default(input, self.packed)
            return output
        if self.weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        output = (Product.apply if torch.is_grad_enabled() else product)(input, self.weight)
        return output if self.bias is None else output + self.bias


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`."""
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
