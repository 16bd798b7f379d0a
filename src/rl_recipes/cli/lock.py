"""`recipe lock`."""

import click

from rl_recipes import catalog, console, locks
from rl_recipes.cli import options
from rl_recipes.problems import refusal


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME[@vN]]...")
@click.option("--check", "verify", is_flag=True, help="Write nothing, and fail if a lock is stale.")
@click.option("--release", is_flag=True, help="Also freeze the named versions in recipes/released.lock.")
@options.json_option
def lock(names: tuple[str, ...], verify: bool, release: bool, as_json: bool) -> int:
    """Record the fingerprint of each target of the recipes in ./recipes."""
    if release and (verify or not names):
        raise refusal("--release", "It takes the names of recipes, and no --check.", "Name what to freeze.")
    local = [entry for entry in catalog.entries("recipe") if entry.is_local]
    entries = [catalog.find("recipe", name) for name in names] or local
    if not entries or (not verify and not set(entries) <= set(local)):
        raise refusal("recipe", "Only recipes in ./recipes can be locked.", "Run this beside that folder.")
    problems = [problem for entry in entries for problem in locks.verify(entry)] if verify else []
    for entry in [] if verify else entries:
        if locks.write(entry):
            console.say(f"Locked {entry}.")
        if release:
            locks.release(entry)
            console.say(f"Released {entry}.")
    if as_json:
        options.emit(options.problems_json(problems))
    elif problems:
        console.report(problems, err=False)
    else:
        click.echo("The locks are up to date.")
    return 1 if problems else 0
