"""Sums up the stored evidence and results of each target. Nothing here probes or measures."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rl_recipes import checks
from rl_recipes.base import catalog
from rl_recipes.base.problems import refuse_errors
from rl_recipes.estimates import benchmarks, exact, verdict
from rl_recipes.estimates.memory import Unmodelled
from rl_recipes.estimates.usage import GIB, Usage
from rl_recipes.jobs import fingerprint, selection
from rl_recipes.jobs.job import Job
from rl_recipes.tools import evidence
from rl_recipes.tools.bench import memory_gate
from rl_recipes.tools.bench.gate import Verdict
from rl_recipes.tools.bench.results import Result
from rl_recipes.tools.evidence import Evidence


@dataclass(frozen=True)
class Peak:
    gib: float
    method: str
    """`measured`, `compiled`, `traced` or `estimated`."""


@dataclass(frozen=True, kw_only=True)
class TargetSummary:
    job: Job
    evidence: list[Evidence]
    usage: Usage | None
    results: list[Result]
    """The results with the target's present fingerprint, oldest first."""
    is_failing: bool
    """Whether the newest result of one of its benchmarks, on any machine, failed or regressed."""

    @property
    def limit_gib(self) -> float | None:
        return self.job.hardware.device.memory_gib

    @property
    def run(self) -> Evidence | None:
        return next((each for each in self.evidence if each.level == "ran"), None)

    @property
    def modelled(self) -> Peak | None:
        if self.usage is None:
            return None
        method = "estimated" if self.usage.method == "estimate" else self.usage.method
        return Peak(self.usage.peak.total / GIB, method)

    @property
    def measured(self) -> Peak | None:
        """The measured peak of a device or, for a CPU target, of the host."""
        figure = "device_gib" if self.limit_gib else "host_gib"
        gib = result.figures[figure] if (result := self.latest("training", figure)) else None
        if gib is None and self.run and not self.run.stale:
            gib = self.run.peak_gib(of_device=bool(self.limit_gib))
        return Peak(gib, "measured") if gib else None

    @property
    def peak(self) -> Peak | None:
        """The larger of the two peaks, as a run's responses may have been far shorter than their limit."""
        return max(filter(None, [self.measured, self.modelled]), key=lambda each: each.gib, default=None)

    @property
    def rivals(self) -> dict[str, Result | None]:
        """Each rival that the target has been or has yet to be compared with, and the newest result."""
        compared = {each.comparison.rival: each for each in self.results if each.comparison}
        rival = benchmarks.load(self.job.framework).rival_run(self.job)
        return {rival.goal.rival: None, **compared} if rival else {**compared}

    def latest(self, benchmark: str, figure: str) -> Result | None:
        found = [each for each in self.results if each.benchmark == benchmark and figure in each.figures]
        return found[-1] if found else None


def summarise(verdicts: Sequence[Verdict]) -> list[TargetSummary]:
    jobs = [job for entry in catalog.own_or_shipped() for job in selection.target_jobs(entry).values()]
    return [_summary(job, verdicts) for job in jobs]


def _summary(job: Job, verdicts: Sequence[Verdict]) -> TargetSummary:
    refuse_errors(checks.check_settings(job))
    subject, levels = (str(job.recipe), job.target, fingerprint.of(job)), evidence.every(job)
    own = [each for each in verdicts if (*each.result.series[:2], each.result.fingerprint) == subject]
    newest = {(each.result.benchmark, each.result.machine): each for each in own}
    return TargetSummary(
        job=job,
        evidence=levels,
        usage=_usage(job, levels),
        results=[each.result for each in own],
        is_failing=any(each.is_alarm for each in newest.values()),
    )


def _usage(job: Job, levels: list[Evidence]) -> Usage | None:
    """Return the committed exact figures while they hold, and otherwise the estimate."""
    is_current = any(each.level in ("traced", "compiled") and not each.stale for each in levels)
    with suppress(Unmodelled):
        if is_current and (baseline := memory_gate.baseline(job)):
            return exact.usage(job, baseline.reading)
        return verdict.estimate(job) if job.model.shape else None
    return None
