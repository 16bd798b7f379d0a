"""Runs a function on each of the job's nodes, through the Ray cluster that `rl_trainer.verl.nodes` made."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rl_trainer.doctor.quick import Needs

T = TypeVar("T")


def on_every_node(needs: Needs, function: Callable[..., T], *arguments: Any) -> list[T]:
    return on_each_node(needs, function, [arguments] * needs.nodes)


def on_each_node(needs: Needs, function: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
    """Call `function` on all nodes at once, each with its own devices and arguments, this node first."""
    if needs.nodes == 1:
        return [function(*arguments[0])]
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_gpus=needs.devices)(function)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in _living_nodes()]
    calls = zip(places, arguments, strict=True)
    results: list[T] = ray.get([task.options(scheduling_strategy=place).remote(*own) for place, own in calls])
    return results


def first_address() -> str:
    """Return the address at which the other nodes reach this one."""
    return str(_living_nodes()[0]["NodeManagerAddress"])


def _living_nodes() -> list[Any]:
    """Return the cluster's living nodes, with this one first."""
    import ray

    if not ray.is_initialized():
        ray.init()
    here = ray.get_runtime_context().get_node_id()
    return sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
