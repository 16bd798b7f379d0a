"""How a device's speed is timed, and what it must reach."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

from rl_trainer.doctor import Check, judged

MATRIX, MEMORY = "matrix speed", "memory speed"
SIDE = {"cpu": 768, "gpu": 8192, "tpu": 8192}
"""Of the square matrices that are multiplied."""
COPY_BYTES = {"cpu": 2**28, "gpu": 2**30, "tpu": 2**30}
"""More than any cache holds."""

_RATINGS = {MATRIX: "tflops", MEMORY: "gb_per_s"}
_SHARE_OF_RATING = {MATRIX: 0.25, MEMORY: 0.4}
"""A card's name also covers its PCIe form and its power limit, so a sound one may be far below its rating."""
_FLOORS = {MATRIX: 0.001, MEMORY: 0.3}
"""For a processor, which has no rating."""
_FIXES = {
    "cpu": "Stop other programs, raise the container's CPU limit, or use another machine.",
    "gpu": "Look for other processes, a MIG slice, a low power limit and clock events in `nvidia-smi -q`, "
    "and see that the target names this GPU. If none is the cause, use another machine.",
    "tpu": "Unset XLA_FLAGS and LIBTPU_INIT_ARGS. If they are not the cause, use another TPU VM.",
}
_ROUNDS, _ROUND_SECONDS = 3, 0.2


def calls_per_second(work: Callable[[], object], wait: Callable[[object], object]) -> float:
    """Time `work`. `wait` gets the last call's result, and returns once the device has finished."""

    def seconds(calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            result = work()
        wait(result)
        return perf_counter() - start

    seconds(1)
    calls = max(1, round(_ROUND_SECONDS / seconds(1)))
    return calls / median(seconds(calls) for _ in range(_ROUNDS))


def judge_matrix(kind: str, per_second: float, rated: Mapping[str, float] | None, dtype: str) -> Check:
    return _judge(MATRIX, kind, per_second * 2 * SIDE[kind] ** 3 / 1e12, rated, f"TFLOP/s in {dtype}")


def judge_memory(kind: str, per_second: float, rated: Mapping[str, float] | None) -> Check:
    return _judge(MEMORY, kind, per_second * 2 * COPY_BYTES[kind] / 1e9, rated, "GB/s read and written")


def _judge(name: str, kind: str, speed: float, rated: Mapping[str, float] | None, unit: str) -> Check:
    rating = rated[_RATINGS[name]] if rated else None
    least = _SHARE_OF_RATING[name] * rating if rating else _FLOORS[name]
    share = f", {speed / rating:.0%} of the rated {rating:g}" if rating else ""
    return judged(
        name, speed >= least, f"{speed:.3g} {unit}{share}; it must reach {least:.3g}.", _FIXES[kind]
    )
