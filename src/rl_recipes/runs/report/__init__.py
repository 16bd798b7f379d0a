"""One page with the curves and sample completions of one or more runs. It needs no server and no network."""

import base64
import hashlib
import html
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

from rl_recipes.base import leaks
from rl_recipes.base.curves import Figures, finite
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Refused, refusal, show
from rl_recipes.base.settings import flatten
from rl_recipes.runs import buckets, health, history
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
_OWN_PAGE = re.compile(
    rb"<!doctype html>\n<html lang=\"en\">\n<head>\n(<meta .*\n)+"
    rb"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none';( img-src data:;)? "
    rb"style-src 'unsafe-inline'; script-src( 'sha256-[^']+'){2}\">"
)
"""How both page.html.j2 files begin."""
_MAX_MARKERS = 40
_ROOM_BYTES = 32 * 2**20


def write(runs: Sequence[History], output: Path | None = None) -> Path:
    only = runs[0].record if len(runs) == 1 else None
    page = output or (only.folder if only and not buckets.is_uri(only.plan.output) else Path())
    page = (page / NAME if page.is_dir() else page).absolute()
    if page.suffix not in (".html", ".htm"):  # So that a slip cannot overwrite a log.
        raise refusal(
            "--output", f"{page.name} is not a web page.", "Name a folder, or a file ending in .html."
        )
    require_own(page)
    page.parent.mkdir(parents=True, exist_ok=True)
    metrics.write_atomically(page, render(runs))
    return page


def require_own(page: Path) -> None:
    """Refuse to replace a page that is not a report or a dashboard."""
    with suppress(FileNotFoundError), page.open("rb") as file:
        if not _OWN_PAGE.match(file.read(1024).lstrip()):
            raise refusal("--output", f"{short(page)} is some other page.", "Name another, or delete it.")


def write_for(run: Record) -> None:
    """A run's own page, once it has ended. The last room on a disk is left for its record."""
    with suppress(OSError, Refused):
        if run.state != "running" and shutil.disk_usage(run.folder).free > _ROOM_BYTES:
            write([history.of_run(run)], run.folder)


def render(runs: Sequence[History]) -> str:
    return standalone(
        __name__,
        runs=[_summary(run, index) for index, run in enumerate(runs)],
        charts=[chart for title in _CHARTS if (chart := _chart(title, runs))["traces"]],
        settings=list(_settings(runs)),
    )


def standalone(package: str, **values: Any) -> str:
    """A package's page.html.j2, with Plotly and its charts.js inside it."""
    from jinja2 import Environment, StrictUndefined
    from plotly.offline import get_plotlyjs

    files = resources.files(package)
    scripts = [get_plotlyjs(), files.joinpath("charts.js").read_text(encoding="utf-8")]
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    text = jinja.from_string(files.joinpath("page.html.j2").read_text(encoding="utf-8")).render(
        **values,
        scripts=scripts,
        # The page's policy lets only these scripts run, and lets nothing be loaded.
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
    return text.encode(errors="replace").decode()  # A model can emit half of a surrogate pair.


def _summary(run: History, index: int) -> dict[str, Any]:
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
    """Those of the last step, the middle one and the first."""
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
    """All of one run's, or those in which several differ."""
    each = [dict(flatten(run.record.plan.hparams)) if run.record else {} for run in runs]
    for key in sorted({key for settings in each for key in settings}):
        values = [show(leaks.shown(key, settings[key])) if key in settings else "" for settings in each]
        known = [value for value, settings in zip(values, each, strict=True) if settings]
        if len(known) == 1 or len(set(known)) > 1:
            yield key, values
