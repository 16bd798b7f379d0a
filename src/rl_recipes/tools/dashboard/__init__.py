"""The dashboard: one page with every target's evidence, memory and speed."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rl_recipes.runs import pages
from rl_recipes.tools.bench import gate
from rl_recipes.tools.bench.gate import Verdict
from rl_recipes.tools.bench.results import FIGURES, Result
from rl_recipes.tools.dashboard import charts, targets


def write(results: Sequence[Result], folder: Path) -> Path:
    """Write the dashboard of these results and of the working folder's recipes, and return its path."""
    verdicts = list(gate.judge(results))
    series: dict[tuple[str, ...], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        series[verdict.result.series].append(verdict)
    summaries = targets.summarise(verdicts)
    by_recipe: dict[str, list[targets.TargetSummary]] = defaultdict(list)
    for target in summaries:
        by_recipe[str(target.job.recipe)].append(target)
    return pages.write(
        folder.absolute() / "index.html",
        __name__,
        results=results,
        recipes=by_recipe,
        summaries=summaries,
        series=[each for _, each in sorted(series.items())],
        alarms=[each for each in reversed(verdicts) if each.is_alarm],
        charts=charts,
        figures=FIGURES,
    )
