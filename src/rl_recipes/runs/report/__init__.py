"""One page with the curves and sample completions of one or more runs."""

import html
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_recipes.base import leaks
from rl_recipes.base.curves import Figures, finite
from rl_recipes.base.problems import Refused, refusal, show
from rl_recipes.base.settings import flatten
from rl_recipes.runs import buckets, health, history, pages
from rl_recipes.runs.history import History
from rl_recipes.runs.record import Record
from rl_trainer import metrics

NAME = "report.html"

# Title -> the figures that it draws. A chart for which no run has a figure is left out.
_CHARTS = {
    "Reward": ["reward"],
    "Validation": [],
    "KL from the reference": ["kl"],
    "Response length (tokens)": ["response_tokens"],
    "Rollout throughput (tokens/s)": ["rollout_tokens_per_s"],
    "Peak memory per device (GiB)": ["peak_memory_gib"],
    "Gradient norm": ["grad_norm", "critic_grad_norm"],
    "Entropy": ["entropy"],
    "Step time (s)": ["step_seconds", "rollout_seconds"],
}
# Okabe and Ito's colours, which people with a colour-vision deficiency can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_DASHES = ["solid", "dash", "dot", "dashdot"]
_MAX_MARKERS = 40
_ROOM_BYTES = 32 * 2**20


def write(runs: Sequence[History], output: Path | None = None) -> Path:
    """Write the report to `output` or, by default, into a single run's folder, and return its path."""
    only = runs[0].record if len(runs) == 1 else None
    page = output or (only.folder if only and not buckets.is_uri(only.plan.output) else Path())
    page = (page / NAME if page.is_dir() else page).absolute()
    if page.suffix not in (".html", ".htm"):  # So that a slip cannot overwrite a log.
        raise refusal(
            "--output", f"{page.name} is not a web page.", "Name a folder, or a file ending in .html."
        )
    return pages.write(
        page,
        __name__,
        runs=[_card(run, index) for index, run in enumerate(runs)],
        charts=[chart for title in _CHARTS if (chart := _chart(title, runs))["traces"]],
        settings=list(_settings(runs)),
    )


def write_for(run: Record) -> None:
    """Write a run's own page if it has ended. The last room on a disk is left for its record."""
    with suppress(OSError, Refused):
        if run.state != "running" and shutil.disk_usage(run.folder).free > _ROOM_BYTES:
            write([history.of_run(run)], run.folder)


def _card(run: History, index: int) -> dict[str, Any]:
    plan = run.record.plan if run.record else None
    facts = {"state": run.state}
    samples = metrics.EPISODES if run.episodes else metrics.SAMPLES
    if plan:
        facts |= {
            "recipe": f"{plan.recipe} --target {plan.target}",
            "model": plan.model,
            "data": plan.data,
            "hardware": f"{plan.nodes} × {plan.hardware}" if plan.nodes > 1 else plan.hardware,
            "fingerprint": plan.fingerprint[:16],
        }
    return {
        "name": run.name,
        "colour": _COLOURS[index % len(_COLOURS)],
        "verdict": health.judge(run),
        "facts": facts,
        "samples": _samples(run.record.folder / samples) if run.record else [],
    }


def _samples(path: Path) -> list[dict[str, Any]]:
    """Return the lines of a series for its last step, its middle one and its first."""
    steps = [line["step"] for line in metrics.read(path)]
    wanted = {steps[0], steps[len(steps) // 2], steps[-1]} if steps else set()
    return [line for line in metrics.read(path) if line["step"] in wanted][::-1]


def _chart(title: str, runs: Sequence[History]) -> dict[str, Any]:
    curves = [(run.steps if _CHARTS[title] else run.validations).points for run in runs]
    present = dict.fromkeys(name for points in curves for point in points for name in point if name != "step")
    names = [name for name in _CHARTS[title] or present if name in present]
    traces = []
    for index, (run, points) in enumerate(zip(runs, curves, strict=True)):
        for place, name in enumerate(names):
            if own := [point for point in points if name in point]:
                line = {"color": _COLOURS[index % len(_COLOURS)], "dash": _DASHES[place % len(_DASHES)]}
                label = f"{run.name}: {name}" if len(runs) > 1 else name
                traces.append(_trace(own, name, label) | {"line": line | {"width": 1.6}})
    keys = [(name, _DASHES[place % len(_DASHES)]) for place, name in enumerate(names)]
    return {"title": title, "traces": traces, "keys": keys if len(keys) > 1 or not _CHARTS[title] else []}


def _trace(points: Sequence[Figures], name: str, label: str) -> dict[str, Any]:
    return {
        "x": [point["step"] for point in points],
        "y": [finite(point[name]) for point in points],
        "name": html.escape(label, quote=False),  # Plotly reads tags in a label.
        "mode": "lines+markers" if len(points) <= _MAX_MARKERS else "lines",
        "marker": {"size": 4},
    }


def _settings(runs: Sequence[History]) -> Iterator[tuple[str, list[str]]]:
    """Yield each setting of a single run, or each in which several runs differ, with its values."""
    each = [dict(flatten(run.record.plan.hparams)) if run.record else {} for run in runs]
    for key in sorted({key for settings in each for key in settings}):
        values = [show(leaks.shown(key, settings[key])) if key in settings else "" for settings in each]
        known = [value for value, settings in zip(values, each, strict=True) if settings]
        if len(known) == 1 or len(set(known)) > 1:
            yield key, values
