"""Judges a result against the earlier ones of the same benchmark, workload and machine."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from rl_recipes.tools.bench.results import FIGURES, Result

SLOWDOWN = 0.13
"""The allowed loss of speed. It lies between noise and the 23% lost when a round takes 30% longer."""
GROWTH = {"device_gib": 0.05, "host_gib": 0.15}
"""The allowed growth of memory. The host's peak is sampled, and so varies more."""
WINDOW = 5


@dataclass(frozen=True)
class Change:
    figure: str
    value: float
    baseline: float
    allowed: float

    @property
    def worse_by(self) -> float:
        change = self.value / self.baseline - 1
        return -change if FIGURES[self.figure].bigger_is_better else change

    @property
    def is_regression(self) -> bool:
        return self.worse_by > self.allowed

    def __str__(self) -> str:
        figure = FIGURES[self.figure]
        return (
            f"{figure.label} went from {self.baseline:.4g} to {self.value:.4g} {figure.unit} "
            f"({self.value / self.baseline - 1:+.0%}, where {self.allowed:.0%} is allowed)"
        )


@dataclass(frozen=True)
class Verdict:
    result: Result
    changes: tuple[Change, ...]
    """Empty if there is nothing to compare it with."""

    @property
    def regressions(self) -> list[Change]:
        return [] if self.result.accepted else [each for each in self.changes if each.is_regression]

    @property
    def state(self) -> str:
        if self.result.failure:
            return "failed"
        if self.result.accepted:
            return "accepted"
        return "regressed" if self.regressions else "ok" if self.changes else "first"

    @property
    def is_alarm(self) -> bool:
        return self.state in ("failed", "regressed")


def judge(history: Iterable[Result]) -> Iterator[Verdict]:
    """Judge each result against those before it. One that failed or regressed never joins a baseline."""
    sound: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in history:
        earlier = sound[result.series]
        verdict = Verdict(result, tuple(_changes(result, earlier)))
        if verdict.state == "accepted":
            earlier.clear()
        if not verdict.is_alarm:
            earlier.append(result)
        yield verdict


def gated(result: Result) -> dict[str, float]:
    """Return the figures that the gate watches, each with the share by which it may get worse.

    A job has an accelerator to itself, so there its speed counts as it is. A processor is shared, so there
    only the ratio to the reference workload counts, which the rollout has and a training run has not.
    """
    speeds = ["relative"] if result.workload.get("hardware") == "cpu" else ["tokens_per_s", "steps_per_hour"]
    limits = dict.fromkeys(speeds, SLOWDOWN) | GROWTH
    return {name: allowed for name, allowed in limits.items() if name in result.figures}


def _changes(result: Result, earlier: Sequence[Result]) -> Iterator[Change]:
    """Compare with the better of the latest results, which keep a gain, and the first, which show a drift."""
    for name, allowed in gated(result).items():
        windows = [
            [each.figures[name] for each in window if each.figures.get(name)]
            for window in (earlier[:WINDOW], earlier[-WINDOW:])
        ]
        if medians := [median(window) for window in windows if window]:
            best = max if FIGURES[name].bigger_is_better else min
            yield Change(name, result.figures[name], best(medians), allowed)
