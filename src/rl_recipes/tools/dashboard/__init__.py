"""The dashboard: one page with every target's evidence, memory and speed. It needs no server and no network.

targets  what is known of each target now
charts   Plotly's traces for that, and for the results over commits
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_recipes.runs import report
from rl_recipes.tools.bench import gate
from rl_recipes.tools.bench.gate import Verdict
from rl_recipes.tools.bench.results import FIGURES, Result
from rl_recipes.tools.dashboard import charts, targets
from rl_trainer.metrics import write_atomically

NAME = "index.html"
_ALARMS = 20
"""The newest so many are listed. The charts mark them all."""


def write(results: Sequence[Result], folder: Path) -> Path:
    page = folder.absolute() / NAME
    report.require_own(page)
    text = render(results)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(page, text)
    return page


def render(results: Sequence[Result]) -> str:
    verdicts = list(gate.judge(results))
    series: dict[tuple[str, ...], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        series[verdict.result.series].append(verdict)
    known = targets.every(verdicts)
    by_recipe: dict[str, list[targets.Known]] = defaultdict(list)
    for target in known:
        by_recipe[str(target.job.recipe)].append(target)
    alarms = [each for each in verdicts if each.state in ("regressed", "failed")]
    return report.standalone(
        __name__,
        results=results,
        recipes=by_recipe,
        known=known,
        series=[_series(each) for _, each in sorted(series.items())],
        alarms=alarms[::-1][:_ALARMS],
        alarm_count=len(alarms),
        charts=charts,
        figures=FIGURES,
    )


def _series(verdicts: list[Verdict]) -> dict[str, Any]:
    measured = [each.result for each in verdicts if not each.result.failure]
    return {
        "last": verdicts[-1],
        "measured": measured[-1] if measured else None,
        "charts": charts.history(verdicts),
    }
