"""Speed and measured memory. Each framework implements `Benchmarked` as its `bench` submodule.

The suites in benchmarks/ time the rounds. This package supplies what they time, and keeps what they find.

session   which targets this machine can measure, and the results of one `recipe bench`
process   a trainer-side process in a scratch run's folder
rollout   an engine alone, in rounds
training  the first steps of a real run
results   what is stored, and its export
gate      a result against earlier ones
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, cast

from rl_recipes.jobs import frameworks
from rl_recipes.jobs.job import Job


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One step's rollout, for one replica of the engine."""

    prompts: int
    samples: int
    prompt_tokens: int
    response_tokens: int


@dataclass(frozen=True, kw_only=True)
class Engine:
    module: str
    """In `rl_trainer.bench`."""
    name: str
    workload: Workload
    options: Mapping[str, Any]
    without: tuple[str, ...] = ()
    """Variables of the job's environment to leave out."""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What our figure over a rival's should reach."""

    rival: str
    figure: Literal["tokens_per_s", "steps_per_hour", "total_s"]
    ratio: float


@dataclass(frozen=True, kw_only=True)
class RivalEngines:
    goal: Goal
    ours: Engine
    theirs: Engine


@dataclass(frozen=True, kw_only=True)
class RivalRun:
    """The same training, set up another way."""

    goal: Goal
    settings: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    without: tuple[str, ...] = ()


class Benchmarked(Protocol):
    """Its functions get only jobs whose settings have no errors."""

    PACKAGES: tuple[str, ...]
    """Those whose locked versions a result records."""

    def engine(self, job: Job) -> Engine | None:
        """The one that the job's rollouts use. None if it has no module in `rl_trainer.bench`."""

    def shortened(self, steps: int) -> Mapping[str, Any]:
        """Settings that end a run after so many steps."""

    def phases(self, step: Mapping[str, Any]) -> dict[str, float]:
        """Seconds by phase, from a line of metrics.jsonl. They add up to the step, less any checkpoint."""

    def rival_engines(self, job: Job) -> RivalEngines | None: ...

    def rival_run(self, job: Job) -> RivalRun | None: ...


def load(framework: str) -> Benchmarked:
    return cast(Benchmarked, importlib.import_module(f"{frameworks.PACKAGE}.{framework}.bench"))
