"""Whether a job fits its devices. Each framework implements `MemoryModel` as its `memory` submodule.

usage     what a job holds on one device, phase by phase
verdict   the instant estimate, and the problems that `check` reports from it
exact     runs a framework's probe in a trainer environment, and caches the result
fit       the fastest settings that fit, or the smallest hardware
gate      compares exact results with committed baselines
"""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, cast

from rl_recipes.estimates.usage import Usage
from rl_recipes.images import Image
from rl_recipes.jobs import frameworks
from rl_recipes.jobs.job import Job

Overrides = Mapping[str, Any]
"""Dotted key -> value."""

HEADROOM = 0.10
"""The share of a device that a shipped target leaves free, by the exact method."""
ESTIMATE_HEADROOM = {"gpu": 0.12, "tpu": 0.20}
"""What `fit` leaves free by the estimate, which errs more on a TPU."""


class Unmodelled(Exception):
    """The setting or architecture is outside a method's reach. The argument says which, in a sentence."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """How to get a job's exact figures: `python -m MODULE REQUEST.json RESULT.json` in `image`'s environment.

    REQUEST.json holds `{"request": request, "previous": an earlier result or null}`, and the probe writes one
    JSON object to RESULT.json. From `previous` it may take over whatever it can show to be unchanged. For
    a job that it cannot handle, it writes `{"unmodelled": "why"}`.
    """

    image: Image
    module: str
    request: Mapping[str, Any]
    """JSON with no path in it. Equal requests share a result, so leave out what cannot alter memory."""
    environment: Mapping[str, str] = field(default_factory=dict)


class MemoryModel(Protocol):
    """Its functions get only accelerator jobs whose settings have no errors, and may raise `Unmodelled`."""

    EXACT_METHOD: Literal["traced", "compiled"]

    INERT_CODE: Sequence[str]
    """Glob patterns of trainer-side files that cannot alter the probe's result, such as `tunix/data.py`.

    They are relative to `rl_trainer`. Every other file of the framework's folder counts in the code hash.
    """

    def estimate(self, job: Job, *, shortest: bool = False) -> Usage:
        """By arithmetic, for sequences at their limits; with `shortest`, for the least that a run can use."""

    def probe(self, job: Job) -> Probe: ...

    def read(self, job: Job, result: Mapping[str, Any]) -> Usage:
        """What the probe's result means for the job."""

    def candidates(self, job: Job) -> Iterable[Overrides]:
        """Memory settings that leave the optimisation as it is, fastest first.

        `fit` takes the first that passes the checks and fits, so invalid ones do no harm. Unlike the other
        functions, this one may get a job with errors, which a candidate may mend.
        """


def load(framework: str) -> MemoryModel:
    return cast(MemoryModel, importlib.import_module(f"{frameworks.PACKAGE}.{framework}.memory"))


def require_accelerator(job: Job) -> None:
    if job.hardware.kind == "cpu":
        raise Unmodelled("Memory is modelled for GPUs and TPUs. Name one with --target or --hardware.")
