"""How fast the device multiplies matrices and moves memory."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch
from verl.utils.device import get_device_name, get_torch_device

from rl_trainer.doctor import Check, judged

MATRIX, MEMORY = "matrix speed", "memory speed"
FIXES = {
    "cpu": "Stop other programs that use the processor or fill the RAM, raise the container's CPU limit, or "
    "use another machine.",
    "cuda": "Look for other processes, a MIG slice, a low power limit and clock events in `nvidia-smi -q`, "
    "and see that the target names this GPU. If none is the cause, use another machine.",
}

SHARE_OF_RATING = {MATRIX: 0.4, MEMORY: 0.5}
"""No card sustains its rating, and one that is shared with an equal program gets under half of it."""
FLOORS = {"cpu": {MATRIX: 0.001, MEMORY: 0.3}, "cuda": {MATRIX: 2.0, MEMORY: 40.0}}
"""For a device with no rating."""
SIDE = {"cpu": 768, "cuda": 8192}
COPY_BYTES = {"cpu": 2**28, "cuda": 2**30}
"""More than any cache holds."""
ROUNDS, ROUND_SECONDS = 3, 0.2


def matrix(rated: float | None) -> Check:
    device = get_device_name()
    side, dtype = SIDE[device], torch.float32
    if device == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    # Random, because zeros draw less power and run at a higher clock.
    left, right, product = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    rate = _calls_per_second(lambda: torch.mm(left, right, out=product)) * 2 * side**3 / 1e12
    return _judge(MATRIX, rate, rated, f"TFLOP/s in {str(dtype).removeprefix('torch.')}")


def memory(rated: float | None) -> Check:
    size = COPY_BYTES[get_device_name()]
    source, copy = (torch.ones(size // 4, device=get_device_name()) for _ in range(2))
    rate = _calls_per_second(lambda: copy.copy_(source)) * 2 * size / 1e9
    return _judge(MEMORY, rate, rated, "GB/s read and written")


def _calls_per_second(work: Callable[[], object]) -> float:
    def seconds(calls: int) -> float:
        get_torch_device().synchronize()
        start = perf_counter()
        for _ in range(calls):
            work()
        get_torch_device().synchronize()
        return perf_counter() - start

    work()
    calls = max(1, round(ROUND_SECONDS / seconds(1)))
    return calls / median(seconds(calls) for _ in range(ROUNDS))


def _judge(name: str, rate: float, rated: float | None, unit: str) -> Check:
    device = get_device_name()
    least = SHARE_OF_RATING[name] * rated if rated else FLOORS[device][name]
    share = f", {rate / rated:.0%} of the rated {rated:g}" if rated else ""
    return judged(name, rate >= least, f"{rate:.4g} {unit}{share} (at least {least:.4g})", FIXES[device])
