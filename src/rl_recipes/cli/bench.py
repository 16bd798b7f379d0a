"""`recipe bench`."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from rl_recipes import console
from rl_recipes.cli import options
from rl_recipes.memory import gate
from rl_recipes.memory.gate import Outcome
from rl_recipes.memory.usage import GIB
from rl_recipes.problems import has_errors, refusal
from rl_recipes.selection import Selection


@click.command()
@options.selection_options
@click.option(
    "--memory", is_flag=True, help="Only the OOM gate: exact figures against the committed baselines."
)
@click.option("--accept", is_flag=True, help="Make the figures the new baselines and evidence.")
@click.option("--recompute", is_flag=True, help="Probe even the targets that have not changed.")
@options.json_option
def bench(selection: Selection, memory: bool, accept: bool, recompute: bool, as_json: bool) -> int:
    """Run the suites in ./benchmarks. The gate alone needs neither pytest nor an accelerator."""
    if not memory:
        if selection != Selection() or accept or recompute or as_json:
            raise refusal("--memory", "These arguments belong to the OOM gate.", "Add --memory.")
        return _suites()
    jobs = gate.jobs(selection)
    if accept and selection != Selection(selection.name, selection.target):
        raise refusal(
            "--accept", "A baseline is of a target as its recipe has it.", "Put the change in the recipe."
        )
    if accept and not all(job.recipe and job.recipe.entry.is_local for job in jobs):
        raise refusal(
            "--accept", "It takes only recipes in ./recipes.", "Copy the recipe there with `recipe new`."
        )
    outcomes = [(gate.accept if accept else gate.judge)(job, fresh=recompute) for job in jobs]
    problems = [problem for outcome in outcomes for problem in outcome.problems]
    if as_json:
        options.emit({**options.problems_json(problems), "targets": [_to_json(each) for each in outcomes]})
    else:
        console.report(problems, err=False)
        rows = [_row(each, "accepted" if accept else "ok") for each in outcomes]
        click.echo(console.table(rows) if rows else "There is no accelerator target.")
    return int(has_errors(problems))


def _suites() -> int:
    if not Path("benchmarks").is_dir() or importlib.util.find_spec("pytest_benchmark") is None:
        message = "The suites need a ./benchmarks folder and pytest-benchmark."
        raise refusal("bench", message, "Use `hatch run recipe bench` in a checkout, or add --memory.")
    return int(bool(subprocess.run([sys.executable, "-m", "pytest", "benchmarks"]).returncode))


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
