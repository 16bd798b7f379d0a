"""Plotly's traces and layouts. charts.js adds what depends on the browser's colours."""

import html
from collections.abc import Sequence
from typing import Any

from rl_recipes.estimates.usage import GIB
from rl_recipes.tools.bench import gate
from rl_recipes.tools.bench.gate import Verdict
from rl_recipes.tools.bench.results import FIGURES, Result
from rl_recipes.tools.dashboard.targets import TargetSummary
from rl_recipes.tools.evidence import RunEntry

Chart = dict[str, Any]

# Okabe and Ito's colours, each with its own pattern, so that neither has to be told apart alone.
METHODS = {
    "measured": ("#009e73", ""),
    "compiled": ("#cc79a7", "x"),
    "traced": ("#0072b2", "/"),
    "estimated": ("#999999", "."),
}
_MEASURED, _ALARM = METHODS["measured"][0], "#d55e00"
_MAX_MARKERS = 60
_TICKS = 4


def memory(target: TargetSummary) -> Chart:
    assert target.limit_gib
    traces = []
    if target.usage and target.modelled:
        phases = target.usage.phases
        parts = [
            "<br>".join(f"{part} {size / GIB:.1f}" for part, size in phase.parts.items() if size)
            for phase in phases
        ]
        traces.append(_bars({each.name: each.total / GIB for each in phases}, target.modelled.method, parts))
    if target.measured:
        traces.append(_bars({"a run's peak": target.measured.gib}, "measured"))
    limit = target.limit_gib
    line = {"type": "line", "x0": limit, "x1": limit, "yref": "paper", "y0": 0, "y1": 1}
    longest = max([limit, *(size for trace in traces for size in trace["x"])])
    layout = {
        "shapes": [line | {"line": {"color": _ALARM, "width": 1.5, "dash": "dash"}}],
        "xaxis": {"range": [0, 1.05 * longest]},
        "yaxis": {"autorange": "reversed", "showgrid": False},
    }
    return {"data": traces, "layout": layout}


def phases(result: Result) -> Chart:
    axes = {"xaxis": {"ticksuffix": " s"}, "yaxis": {"autorange": "reversed", "showgrid": False}}
    return {"data": [_bars(result.phases, "measured")], "layout": axes}


def reward(target: TargetSummary) -> Chart:
    run = target.run and target.run.entry
    assert isinstance(run, RunEntry)
    curves = {"training": run.curve.get("reward", {}), "validation": run.validation.get("reward", {})}
    traces = [
        {
            "x": list(map(int, curve)),
            "y": list(curve.values()),
            "name": name,
            "mode": "lines" if name == "training" else "markers",
            "line": {"color": _MEASURED},
            "marker": {"color": _MEASURED, "size": 8},
        }
        for name, curve in curves.items()
    ]
    steps = {"tick0": 1, "dtick": 1} if len(curves["training"]) < 10 else {}
    return {"data": traces, "layout": {"xaxis": steps, "yaxis": {"rangemode": "tozero"}}}


def history(verdicts: Sequence[Verdict]) -> dict[str, Chart]:
    """Return a chart over commits, by its title, for speed and for each figure that the gate watches."""
    results = [each.result for each in verdicts]
    speed = "steps_per_hour" if results[-1].benchmark == "training" else "tokens_per_s"
    wanted = {speed, *(name for result in results for name in gate.gated(result))}
    places = range(len(results) - 1, -1, -max(1, len(results) // _TICKS))
    ticks = {
        "tickvals": list(places),
        "ticktext": [_escaped(commit_label(results[place])) for place in places],
    }
    layout = {
        "xaxis": {**ticks, "range": [-0.5 - len(results) / 50, len(results) * 1.02 - 0.5], "tickangle": 0},
        "yaxis": {"rangemode": "tozero"},
    }
    return {
        f"{figure.label} ({figure.unit})": {"data": _over_commits(verdicts, name), "layout": layout}
        for name, figure in FIGURES.items()
        if name in wanted
    }


def commit_label(result: Result) -> str:
    if result.commit is None:
        return result.time[:10]
    return result.commit[:7] + ("+" if result.commit.endswith("-dirty") else "")


def _over_commits(verdicts: Sequence[Verdict], name: str) -> list[dict[str, Any]]:
    """Return the traces of one figure. A failure has no figure, and is marked on the axis."""
    points: dict[str, list[tuple[int, float, str]]] = {"measured": [], "regressed": [], "failed": []}
    for place, verdict in enumerate(verdicts):
        result = verdict.result
        label = _escaped(f"{commit_label(result)}, {result.time[:16].replace('T', ' ')}")
        if result.failure:
            points["failed"].append((place, 0, f"{label}<br>{_escaped(result.failure[:80])}"))
        elif name in result.figures:
            points["measured"].append((place, result.figures[name], label))
        for change in verdict.regressions:
            if change.figure == name:
                points["regressed"].append((place, change.value, f"{label}<br>{change.worse_by:.0%} worse"))
    styles: dict[str, dict[str, Any]] = {
        "measured": {
            "mode": "lines+markers" if len(verdicts) <= _MAX_MARKERS else "lines",
            "line": {"color": _MEASURED, "width": 1.6},
            "marker": {"size": 6},
        },
        "regressed": {"mode": "markers", "marker": {"color": _ALARM, "size": 11, "symbol": "diamond"}},
        "failed": {"mode": "markers", "marker": {"color": _ALARM, "size": 11, "symbol": "x"}},
    }
    shared = {"hovertemplate": "%{y:.4~g}<br>%{text}<extra></extra>", "cliponaxis": False}
    return [
        {
            "name": kind,
            **dict(zip(("x", "y", "text"), zip(*own, strict=True), strict=True)),
            **styles[kind],
            **shared,
        }
        for kind, own in points.items()
        if own
    ]


def _bars(sizes: dict[str, float], method: str, details: list[str] | None = None) -> dict[str, Any]:
    colour, shape = METHODS[method]
    pattern = {"shape": shape, "size": 5, "solidity": 0.35, "fillmode": "replace"}
    return {
        "type": "bar",
        "orientation": "h",
        "name": method,
        "x": [round(size, 3) for size in sizes.values()],
        "y": list(map(_escaped, sizes)),
        "marker": {"color": colour, "line": {"color": colour, "width": 1}, "pattern": pattern},
        "texttemplate": "%{x:.1f}",
        "textposition": "outside",
        "cliponaxis": False,
        "hovertext": details,
        "hoverinfo": "text+name" if details else "x+name",
    }


def _escaped(text: str) -> str:
    """Escape a label, in which Plotly would read tags."""
    return html.escape(text, quote=False)
