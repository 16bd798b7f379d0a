"""`python -m rl_trainer.tunix.doctor.devices REQUEST.json RESULT.jsonl`: the chips and their links."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl_trainer.doctor import Check, attempted, judged, skipped, speeds, stages

_ALL_REDUCE_BYTES = {"cpu": 2**24, "tpu": 2**28}


def matrix_speed(kind: str, rated: Mapping[str, float] | None) -> Check:
    dtype, side = "float32" if kind == "cpu" else "bfloat16", speeds.SIDE[kind]
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return speeds.judge_matrix(kind, _slowest_rate(kind, lambda x: x @ x, matrix), rated, dtype)


def memory_speed(kind: str, rated: Mapping[str, float] | None) -> Check:
    values = jnp.ones((speeds.COPY_BYTES[kind] // 4 // 1024, 1024))
    return speeds.judge_memory(kind, _slowest_rate(kind, lambda x: x + 1, values), rated)


def _slowest_rate(kind: str, function: Callable[[Any], Any], argument: Any) -> float:
    """Return the slowest device's calls per second. A processor's virtual devices count as one."""
    program = jax.jit(function)
    devices = jax.devices()[:1] if kind == "cpu" else jax.devices()
    calls = (functools.partial(program, jax.device_put(argument, device)) for device in devices)
    return min(speeds.calls_per_second(call, jax.block_until_ready) for call in calls)


def all_reduce(kind: str) -> Check:
    count, size = jax.device_count(), _ALL_REDUCE_BYTES[kind]
    if count == 1:
        return skipped("all-reduce", "The job has one device.")
    mesh, rows = Mesh(np.array(jax.devices()), "chips"), PartitionSpec("chips")
    own_numbers = np.arange(1, count + 1, dtype=np.float32).repeat(size // 4).reshape(-1, 1024)
    values = jax.device_put(own_numbers, NamedSharding(mesh, rows))
    program = jax.jit(
        jax.shard_map(lambda x: jax.lax.psum(x, "chips"), mesh=mesh, in_specs=rows, out_specs=rows)
    )
    # One at a time: virtual devices that wait for each other in two collectives at once can deadlock.
    per_second = speeds.calls_per_second(lambda: program(values).block_until_ready(), lambda _: None)
    is_right = bool((np.asarray(program(values)) == count * (count + 1) / 2).all())
    speed = per_second * 2 * size * (count - 1) / count / 1e9
    way = "the slice's own links" if kind == "tpu" else "shared memory"
    figure = f"{speed:.3g} GB/s among {count} devices, over {way}." if is_right else "The sum is wrong."
    return judged("all-reduce", is_right, figure, "A chip or a link is faulty. Use another machine.")


def examine(request: Mapping[str, Any]) -> Iterator[Check]:
    kind, rated = request["needs"]["kind"], request["rated"]
    yield attempted("all-reduce", all_reduce, kind)
    yield attempted(speeds.MATRIX, matrix_speed, kind, rated)
    yield attempted(speeds.MEMORY, memory_speed, kind, rated)


if __name__ == "__main__":
    stages.serve(examine)
