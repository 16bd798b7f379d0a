"""The interface between the runner and a place where trainers run. Each module here implements it.

A launcher knows no framework. It starts the plan's command in the run's folder under
`rl_trainer.supervise`, which writes the log and the exit status there.
"""

import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from rl_recipes.base.problems import Problem, choose_from, refusal
from rl_recipes.runs.causes import Exit

if TYPE_CHECKING:
    from rl_recipes.jobs.job import Job
    from rl_recipes.runs.plan import Plan

CLUSTERS = ("iris", "kinetic", "kuberay", "ray")
"""These train on other machines, and implement `rl_recipes.cluster.Cluster` instead."""

Handle = dict[str, Any]
"""What finds a submitted trainer again, from any process. The run record stores it as JSON."""


class Launcher(Protocol):
    def downloads(self, job: "Job") -> dict[str, tuple[Path, float]]:
        """What `prepare` has yet to write: what -> (where, GiB)."""

    def preflight(self, job: "Job") -> Iterable[Problem]:
        """Why the job could not run there, found without downloading anything."""

    def prepare(self, job: "Job", plan: "Plan") -> "Plan":
        """Build what the trainer runs in. The plan comes back with whatever that pinned."""

    def inspect(self, job: "Job", plan: "Plan") -> Iterable[Problem]:
        """The rest of the preflight, which needs what `prepare` built."""

    def submit(self, plan: "Plan") -> Handle:
        """Start the trainer, from the plan and the run's folder alone."""

    def status(self, handle: Handle) -> Exit | None:
        """None while it runs."""

    def cancel(self, handle: Handle) -> None:
        """Return once nothing of it is left. Also called after it has ended by itself."""


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> Launcher:
    if name not in names():
        raise refusal("--on", f"There is no launcher called {name}.", choose_from(name, names()))
    return cast(Launcher, importlib.import_module(f"{__name__}.{name}"))
