"""`recipe bench`."""

from pathlib import Path
from typing import Any

import click

from rl_recipes.base import console
from rl_recipes.base.problems import has_errors, refusal
from rl_recipes.cli import options, speed
from rl_recipes.estimates.usage import GIB
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools.bench import memory_gate
from rl_recipes.tools.bench.memory_gate import Outcome
from rl_recipes.tools.evidence import table

results_option = click.option(
    "--results",
    "folder",
    type=click.Path(path_type=Path),
    help="The folder of earlier results. Default: benchmarks/results.",
)


@click.command()
@options.selection_options
@click.option("--only", type=click.Choice(speed.SUITES), multiple=True, help="Run only these suites.")
@click.option("--compare", is_flag=True, help="Also run each benchmark's rival, in alternate rounds.")
@click.option("--rounds", type=click.IntRange(1, 1000), help="Of each benchmark, after its warm-up.")
@results_option
@click.option(
    "--export",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for github-action-benchmark's files.",
)
@click.option(
    "--memory", is_flag=True, help="Only the OOM gate: exact figures against the committed baselines."
)
@click.option("--accept", is_flag=True, help="Make the figures the new baselines.")
@click.option(
    "--recompute", is_flag=True, help="With --memory, probe even the targets that have not changed."
)
@options.json_option
def bench(
    selection: Selection, memory: bool, accept: bool, recompute: bool, as_json: bool, **timing: Any
) -> int:
    """Measure the speed and memory of each target that this machine can run, and fail on a regression.

    With --memory it runs the OOM gate alone, which needs neither pytest nor an accelerator.
    """
    if accept and selection != Selection(selection.name, selection.target):
        raise refusal(
            "--accept", "A baseline is of a target as its recipe has it.", "Put the change in the recipe."
        )
    if not memory:
        if recompute:
            raise refusal("--recompute", "It belongs to the OOM gate.", "Add --memory.")
        return speed.run(selection, accept=accept, as_json=as_json, **timing)
    if any(timing.values()):
        raise refusal(
            "--memory", "The OOM gate times nothing and keeps no history.", "Drop the other options."
        )
    jobs = memory_gate.jobs(selection)
    if accept and not all(job.recipe and job.recipe.entry.is_local for job in jobs):
        raise refusal(
            "--accept", "It takes only recipes in ./recipes.", "Copy the recipe there with `recipe new`."
        )
    outcomes = [(memory_gate.accept if accept else memory_gate.judge)(job, fresh=recompute) for job in jobs]
    if accept:
        table.write()
    problems = [problem for outcome in outcomes for problem in outcome.problems]
    if as_json:
        options.emit({**options.problems_json(problems), "targets": [_to_json(each) for each in outcomes]})
    else:
        console.report(problems, err=False)
        rows = [_row(each, "accepted" if accept else "ok") for each in outcomes]
        click.echo(console.table(rows) if rows else "There is no accelerator target.")
    return int(has_errors(problems))


def _changed(outcome: Outcome) -> bool:
    return outcome.baseline is None or outcome.reading != outcome.baseline.reading


def _to_json(outcome: Outcome) -> dict[str, Any]:
    job, usage = outcome.job, outcome.usage.to_json() if outcome.usage else {}
    facts = {"recipe": str(job.recipe), "target": job.target, "ok": not has_errors(outcome.problems)}
    return {**facts, "changed": _changed(outcome), **usage}


def _row(outcome: Outcome, success: str) -> list[str]:
    state, usage = "failed" if has_errors(outcome.problems) else success, outcome.usage
    if usage is None:
        return [state if outcome.baseline else "skipped", str(outcome.job), "", "not modelled"]
    figures = f"{usage.peak.total / GIB:5.1f} of {usage.limit_gib} GiB ({usage.peak.name})"
    return [state, str(outcome.job), figures, usage.method if _changed(outcome) else "unchanged"]
