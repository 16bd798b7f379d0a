"""What the parts of the node program share: the node's place in its job, and how it waits."""

import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rl_trainer import remote
from rl_trainer.durable import Store

POLL_S = 0.2
SYNC_EVERY_S = 1
"""How often a node reads and writes the run's output."""


class NodeError(Exception):
    """This node cannot do its part of the job. `kind` is the cause's, as the run's record names it."""

    def __init__(self, message: str, fix: str, kind: str = "other") -> None:
        super().__init__(message)
        self.fix, self.kind = fix, kind


@dataclass
class Node:
    store: Store
    job: str
    index: int
    address: str
    parent: int | None
    plan: dict[str, Any]
    start: str = field(default_factory=lambda: secrets.token_hex(4))
    """Tells this start of the job from an earlier one. All nodes take node 0's."""
    stop_requested: threading.Event = field(default_factory=threading.Event)

    @property
    def count(self) -> int:
        """How many nodes the job has."""
        return int(self.plan["nodes"])

    @property
    def must_stop(self) -> bool:
        return self.stop_requested.is_set() or self.parent not in (None, os.getppid())

    def read(self, name: str) -> Any:
        return self.store.read(remote.job_file(self.job, name))

    def read_current(self, name: str) -> Any:
        """Return a message of this start of the job, or None if there is only an earlier start's, or none."""
        message = self.read(name)
        return message if message and message["start"] == self.start else None

    def write(self, name: str, value: Any) -> None:
        self.store.write(remote.job_file(self.job, name), value)


@contextmanager
def tolerating_outage() -> Iterator[None]:
    """Turn a failure to reach the output into a warning, so that training goes on."""
    try:
        yield
    except OSError as error:
        print(f"warning: the output cannot be reached, and will be tried again: {error}", file=sys.stderr)


def wait_until(condition: Callable[[], Any], seconds: float) -> Any:
    """Return the first true value of `condition`, or its last one once the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return value
