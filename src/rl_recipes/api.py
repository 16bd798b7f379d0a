"""The commands that start and follow runs, as Python calls for notebooks. Bad input raises `Refused`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_recipes import launchers
from rl_recipes.base import console
from rl_recipes.base.problems import Problem, choose_from, refusal
from rl_recipes.base.problems import Refused as Refused
from rl_recipes.formats.site import FLAGS
from rl_recipes.jobs import errata, selection
from rl_recipes.jobs.job import Job
from rl_recipes.launchers.cluster import preview
from rl_recipes.runner import cancelling, launch, lookup, resuming
from rl_recipes.runs import health, plan
from rl_trainer import metrics, supervise

_POLL_S = 2


@dataclass(frozen=True)
class Run:
    """A run by its id, folder or URI. Each call looks at it afresh, so it outlasts a kernel's restart."""

    output: str

    def record(self) -> dict[str, Any]:
        """Its run.json, with the state that it has now."""
        return lookup.find(self.output).to_json()

    def status(self) -> dict[str, Any]:
        """As `recipe status --json`."""
        found = lookup.read_history(self.output)
        return health.document(found, health.judge(found))

    def metrics(self) -> list[dict[str, Any]]:
        return list(metrics.read(lookup.find(self.output).folder / metrics.METRICS))

    def logs(self) -> str:
        log = lookup.find(self.output).folder / supervise.LOG
        return log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""

    def wait(self, timeout_s: float = float("inf")) -> str:
        """Its state once it has ended, or `running` after the timeout."""
        deadline = time.monotonic() + timeout_s
        while (state := lookup.find(self.output).state) == "running" and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return state

    def cancel(self) -> str:
        return cancelling.cancel(lookup.find(self.output)).state

    def resume(self, *, step: int | None = None, force: bool = False, **site: Any) -> "Run":
        resuming.resume(
            lookup.find(self.output), step=step, force=force, detach=True, site_flags=_site_flags(site)
        )
        return self


def submit(recipe: str, *overrides: str, force: bool = False, **options: Any) -> Run:
    """`recipe RECIPE OVERRIDES… --detach`. The options are those of `dry_run`."""
    job, planned, warnings = _planned(recipe, overrides, force=force, **options)
    return Run(launch.run(job, planned, warnings, force=force, detach=True).plan.output)


def dry_run(recipe: str, *overrides: str, **options: Any) -> dict[str, Any]:
    """`recipe RECIPE OVERRIDES… --dry-run --json`. Each flag is an option, and `tags` is a mapping."""
    job, planned, warnings = _planned(recipe, overrides, **options)
    console.report([*warnings, *preview.warnings(job, planned)])
    return preview.document(planned)


def _planned(
    recipe: str,
    overrides: Sequence[str],
    *,
    on: str = plan.DEFAULT_LAUNCHER,
    target: str | None = None,
    hardware: str | None = None,
    nodes: int | None = None,
    model: str | Path | None = None,
    data: str | Path | None = None,
    output: str | Path | None = None,
    retries: int = plan.RETRIES,
    tags: Mapping[str, object] | None = None,
    force: bool = False,
    **site: Any,
) -> tuple[Job, plan.Plan, list[Problem]]:
    launchers.load(on)
    for name, value, least in [("nodes", 1 if nodes is None else nodes, 1), ("retries", retries, 0)]:
        if not isinstance(value, int) or value < least:
            raise refusal(name, f"It is {value!r}.", f"Give a whole number of at least {least}.")
    if not isinstance(tags, Mapping | None):
        raise refusal("tags", "It is not a mapping.", 'Write it like {"campaign": "tools"}.')
    chosen = selection.Selection(
        recipe,
        target,
        hardware,
        nodes,
        str(model) if model else None,
        Path(data) if data else None,
        overrides,
    )
    job = selection.resolve(chosen)
    errata.announce(job)
    planned, warnings = launch.check_and_plan(
        job,
        on,
        output=str(output) if output else None,
        retries=retries,
        tags=plan.parse_tags(f"{key}={value}" for key, value in (tags or {}).items()),
        site_flags=_site_flags(site),
        force=force,
    )
    return job, planned, warnings


def _site_flags(site: dict[str, Any]) -> dict[str, Any]:
    for name in site.keys() - set(FLAGS):
        raise refusal(name, "There is no such option.", choose_from(name, FLAGS))
    return site
