"""One `recipe bench`: the targets that this machine can measure, and what becomes of their results."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_recipes import checks
from rl_recipes.base import catalog
from rl_recipes.base.problems import Problem, Refused, refusal, refuse_errors
from rl_recipes.checks import preflight
from rl_recipes.estimates import benchmarks
from rl_recipes.estimates.benchmarks import Workload
from rl_recipes.jobs import recipe, selection
from rl_recipes.jobs.job import Job
from rl_recipes.jobs.selection import Selection
from rl_recipes.launchers import local
from rl_recipes.runner import launch
from rl_recipes.runs import plan, record
from rl_recipes.tools.bench import gate, process, results
from rl_recipes.tools.bench.gate import Verdict
from rl_recipes.tools.bench.results import Comparison, Result, rounded


@dataclass(kw_only=True)
class Measurement:
    """What a suite fills in."""

    method: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)
    comparison: Comparison | None = None


class Session:
    def __init__(
        self,
        chosen: Selection | None = None,
        *,
        folder: Path = results.FOLDER,
        rounds: int | None = None,
        compare: bool = False,
        accept: bool = False,
    ) -> None:
        self.chosen = chosen or Selection()
        self.rounds, self.compare, self.accept = rounds, compare, accept
        self.history = results.read(folder)
        # A trial of other settings is compared with the history, and stays out of it.
        is_trial = self.chosen != Selection(self.chosen.name, self.chosen.target)
        self.file = None if is_trial else results.new_file(folder)
        self.jobs: list[Job] = []
        self.not_measured: list[tuple[Job, str]] = []
        self.verdicts: list[Verdict] = []
        self.problems: list[Problem] = []
        for job in _selected(self.chosen):
            refuse_errors(checks.check_settings(job))
            if obstacle := _obstacle(job):
                self.not_measured.append((job, obstacle.message))
            else:
                self.jobs.append(job)

    def would_regress(self, job: Job, benchmark: str, workload: Workload, figures: dict[str, float]) -> bool:
        result = replace(self._blank(job, benchmark, workload), figures=figures)
        return bool(self._judge(result).regressions)

    @contextmanager
    def measuring(self, job: Job, benchmark: str, workload: Workload | None) -> Iterator[Measurement]:
        """Records the measurement, or the failure of what it measured, and appends its verdict."""
        found = Measurement()
        try:
            launch.prepare(job)  # So that no round includes a download or a build.
            with process.Neighbours() as neighbours:
                yield found
            result = replace(
                self._blank(job, benchmark, workload),
                method=f"{found.method}; other programs kept {neighbours.cores:.1f} cores busy",
                figures={name: rounded(value) for name, value in found.figures.items() if value},
                phases={name: rounded(value) for name, value in found.phases.items()},
                rounds={name: list(map(rounded, times)) for name, times in found.rounds.items() if times},
                comparison=found.comparison,
            )
        except process.Failed as failed:
            result = replace(self._blank(job, benchmark, workload), failure=str(failed), accepted=False)
            self._problem(result, str(failed), f"{failed.cause.fix} Its output is in {failed.log}.")
        except Refused as refused:
            self.problems += [replace(each, origin=each.origin or str(job)) for each in refused.problems]
            raise
        self.verdicts.append(verdict := self._judge(result))
        for change in verdict.regressions:
            self._problem(result, f"Its {change}.", "If that is meant, run this again with --accept.")
        if self.file:  # After each, so that a later crash or Ctrl-C loses none.
            results.write(self.file, (each.result for each in self.verdicts))

    def _judge(self, result: Result) -> Verdict:
        *_, verdict = gate.judge([*self.history, result])
        return verdict

    def _problem(self, result: Result, message: str, fix: str) -> None:
        origin = f"{result.recipe} --target {result.target}"
        self.problems.append(Problem(key=result.benchmark, origin=origin, message=message, fix=fix))

    def _blank(self, job: Job, benchmark: str, workload: Workload | None) -> Result:
        planned = plan.make(job)
        sizes: dict[str, Any] = asdict(workload) if workload else {}
        return Result(
            benchmark=benchmark,
            recipe=planned.recipe,
            target=planned.target,
            time=record.now(),
            commit=planned.commit,
            fingerprint=planned.fingerprint,
            machine=results.describe_machine(job.hardware),
            versions=_versions(job),
            workload={"hardware": job.hardware.name, "model": job.model.name, **sizes},
            method="",
            accepted=self.accept,
        )


def _selected(chosen: Selection) -> list[Job]:
    """With no name, every recipe. With no target, all that the recipe has."""
    if chosen.name is None and chosen != Selection(target=chosen.target):
        raise refusal("recipe", "No recipe is named.", "`recipe list` shows them.")
    if chosen.name and chosen != Selection(chosen.name):
        return [selection.resolve(chosen)]
    names = [chosen.name] if chosen.name else map(str, catalog.own_or_shipped())
    jobs = [
        selection.of_target(loaded, target)
        for loaded in map(recipe.load, names)
        for target in loaded.targets.values()
        if chosen.target in (None, target.name)
    ]
    if not jobs:
        raise refusal(
            "target", f"No recipe has a target called {chosen.target}.", "`recipe list` shows them."
        )
    return jobs


def _obstacle(job: Job) -> Problem | None:
    try:
        found = [*local.preflight(job), *preflight.credentials(job)]
    except Refused as refused:
        found = list(refused.problems)
    errors = [problem for problem in found if problem.severity == "error"]
    return min(errors, key=lambda problem: problem.key != "hardware", default=None)


def _versions(job: Job) -> dict[str, str]:
    lock = job.image.requirements.read_text(encoding="utf-8-sig")
    pins = dict(re.findall(r"^([\w.-]+)==([^\s;]+)", lock, re.MULTILINE))
    wanted = benchmarks.load(job.framework).PACKAGES
    return {"python": job.image.python, **{name: pins[name] for name in wanted if name in pins}}
