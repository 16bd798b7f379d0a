"""`recipe run` and `recipe prepare`."""

import shlex
from pathlib import Path

import click

from rl_recipes import console, launchers, plan
from rl_recipes.check import check
from rl_recipes.cli import options
from rl_recipes.plan import Plan
from rl_recipes.problems import refusal, refuse_errors
from rl_recipes.runs import launch, progress
from rl_recipes.selection import Selection


@click.command()
@options.selection_options
@options.launcher_option
@click.option("--output", metavar="DIR", help="The run's folder. Default: runs/<id>.")
@click.option("--dry-run", is_flag=True, help="Check, print the plan, and stop.")
@click.option("--force", is_flag=True, help="Go on even if this machine seems too small or too busy.")
@options.json_option
def run(
    selection: Selection, launcher: str, output: str | None, dry_run: bool, force: bool, as_json: bool
) -> int:
    """Check a recipe, then train it. `recipe NAME` does the same."""
    if output and "://" in output:
        raise refusal("--output", f"{output} is not a folder on this machine.", "Name a folder.")
    job, folder = options.recipe_job(selection), Path(output) if output else None
    if dry_run:
        launchers.load(launcher)
        console.report(refuse_errors(check(job)))
        planned = plan.make(job, launcher, folder)
        options.emit(planned.to_json()) if as_json else click.echo(_describe(planned))
        return 0
    record = launch.run(job, launcher, folder, force=force)
    click.echo(progress.summary(record), err=as_json)
    if as_json:
        options.emit(record.to_json())
    return 0 if record.state == "succeeded" else 1


@click.command()
@options.selection_options
@options.launcher_option
@options.json_option
def prepare(selection: Selection, launcher: str, as_json: bool) -> None:
    """Build the environment and fetch the model and data, so that a run needs no network."""
    job = options.recipe_job(selection)
    launch.prepare(job, launcher)
    options.emit(options.problems_json([])) if as_json else click.echo(f"{job} is ready to run offline.")


def _describe(planned: Plan) -> str:
    facts = {
        "recipe": f"{planned.recipe} --target {planned.target}",
        "fingerprint": planned.fingerprint,
        "commit": planned.commit or "none",
        "hardware": f"{planned.hardware}, {planned.nodes} node(s), on {planned.launcher}",
        "image": f"{planned.image['name']} (lock {planned.image['lock_hash'][:16]})",
        "model": planned.model,
        "data": planned.data,
        "secrets": ", ".join(planned.secrets) or "none",
        "output": planned.output,
    }
    variables = [f"{name}={shlex.quote(value)}" for name, value in sorted(planned.environment.items())]
    words = [
        *variables,
        shlex.join(planned.command[:3]),
        *(f"  {shlex.quote(word)}" for word in planned.command[3:]),
    ]
    return console.table(facts.items()) + "\n\n" + " \\\n".join(words)
