"""All of verl's checks, in the order of their cost. On several nodes, this runs on the first."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_trainer.doctor import Check, quick, sample, skipped, speeds, stages, worst_of_nodes
from rl_trainer.verl.doctor import network, rollout
from rl_trainer.verl.doctor.nodes import on_every_node

ENGINE = ("packed attention", "chunked log-probs", "checkpoint", "peak memory", speeds.MATRIX, speeds.MEMORY)


def examine(request: Mapping[str, Any]) -> Iterator[Check]:
    needs = quick.Needs(**request["needs"])
    yield from (of_machines := worst_of_nodes(on_every_node(needs, _machine, needs)))
    if reason := quick.obstacle(of_machines):
        yield from (skipped(name, reason) for name in (network.NAME, *ENGINE, *sample.SYNCS.values()))
        return
    yield (of_network := network.check(needs))
    if reason := request["unsupported"]:
        yield from (skipped(name, reason) for name in (*ENGINE, *sample.SYNCS.values()))
        return
    module = "rl_trainer.verl.doctor.engine"
    yield from worst_of_nodes(on_every_node(needs, stages.checks_of, module, request["engine"], ENGINE))
    if of_network.state == "failed" and of_network.fix == network.UNREACHABLE:
        yield from (skipped(name, "It needs the all-reduce.") for name in sample.SYNCS.values())
    else:
        yield from rollout.checks(needs, request["rollout"])


def _machine(needs: quick.Needs) -> list[Check]:
    return quick.check_machine(needs, Path.cwd(), sys.executable)
