"""All of Tunix's checks, in the order of their cost."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_trainer.doctor import Check, quick, sample, skipped, stages

DEVICES = ("all-reduce", "matrix speed", "memory speed")
TRAINING = ("chunked log-probs", *sample.SYNCS.values(), "checkpoint")


def examine(request: Mapping[str, Any]) -> Iterator[Check]:
    of_machine = quick.check_machine(quick.Needs(**request["needs"]), Path.cwd(), sys.executable)
    yield from of_machine
    yield skipped("packed attention", "Tunix pads its sequences.")
    yield skipped(
        "peak memory", "Tunix's memory is not traced: it comes from the compiler that training uses."
    )
    obstacle = quick.obstacle(of_machine)
    for module, names, reason in [
        ("devices", DEVICES, obstacle),
        ("training", TRAINING, obstacle or request["unsupported"]),
    ]:
        if reason:
            yield from (skipped(name, reason) for name in names)
        else:
            yield from stages.checks_of(f"{__package__}.{module}", request, names)
