"""`recipe evidence`."""

import click

from rl_recipes import console, evidence
from rl_recipes.cli import options
from rl_recipes.documents import short
from rl_recipes.evidence import ran, table
from rl_recipes.problems import has_errors
from rl_recipes.runs import record


@click.group("evidence")
def evidence_command() -> None:
    """Record what is known to work."""


@evidence_command.command()
@click.argument("run")
@options.json_option
def add(run: str, as_json: bool) -> int:
    """Check a finished run against its recipe's expected result, and record it as `ran`."""
    found = record.find(run)
    job = ran.target_of(found)
    problems = ran.add(job, found)
    written = [] if has_errors(problems) else [short(path) for path in (evidence.path(job), *table.write())]
    if as_json:
        subject = {"recipe": str(job.recipe), "target": job.target, "evidence": evidence.of(job).level}
        options.emit({**options.problems_json(problems), **subject, "written": written})
    else:
        console.report(problems, err=False)
        click.echo(
            f"{ran.summary(job)}\nCommit {', '.join(written)}." if written else "Nothing was recorded."
        )
    return int(has_errors(problems))
