"""How fast the device multiplies matrices and moves memory."""

from collections.abc import Callable, Mapping

import torch
from verl.utils.device import get_device_name, get_torch_device

from rl_trainer.doctor import Check, speeds


def matrix(rated: Mapping[str, float] | None) -> Check:
    side, dtype = speeds.SIDE[_kind()], torch.float32
    if _kind() == "gpu":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    # Random, because zeros draw less power and run at a higher clock.
    left, right, product = (torch.randn(side, side, device=get_device_name(), dtype=dtype) for _ in range(3))
    per_second = _per_second(lambda: torch.mm(left, right, out=product))
    return speeds.judge_matrix(_kind(), per_second, rated, str(dtype).removeprefix("torch."))


def memory(rated: Mapping[str, float] | None) -> Check:
    source, copy = (torch.ones(speeds.COPY_BYTES[_kind()] // 4, device=get_device_name()) for _ in range(2))
    return speeds.judge_memory(_kind(), _per_second(lambda: copy.copy_(source)), rated)


def _per_second(work: Callable[[], object]) -> float:
    return speeds.calls_per_second(work, lambda _result: get_torch_device().synchronize())


def _kind() -> str:
    return "cpu" if get_device_name() == "cpu" else "gpu"
