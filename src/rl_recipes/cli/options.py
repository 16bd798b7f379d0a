"""The arguments and the JSON output that commands share."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from rl_recipes.base import console
from rl_recipes.base.problems import Problem, has_errors, refusal
from rl_recipes.formats import site
from rl_recipes.jobs import errata
from rl_recipes.jobs.job import Job
from rl_recipes.jobs.selection import Selection, resolve

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
launcher_option = click.option(
    "--on", "launcher", default="local", show_default=True, help="Where it trains."
)
framework_option = click.option(
    "--framework", help="Take a bare command line of this framework, with no recipe."
)

tag_option = click.option(
    "--tag", "tags", multiple=True, metavar="KEY[=VALUE]", help="A label that groups runs."
)

_SITE: dict[str, dict[str, Any]] = {
    **{
        name: {"help": f"{flag.description} Or RECIPE_{name.upper()}."}
        for name, flag in site.flags_of(site.ClusterFlags).items()
    },
    "site": {"metavar": "FILE", "help": f"The site file. Or RECIPE_SITE; default: ./{site.FILE}."},
    "allow_dirty": {
        "is_flag": True,
        "help": "Launch uncommitted changes on a cluster, and store their diff.",
    },
    "plain_secrets": {
        "is_flag": True,
        "help": "Let secrets travel in plain text where nothing else can carry them.",
    },
}

_SELECTION = [
    click.argument("words", nargs=-1, metavar="NAME[@vN] [KEY=VALUE]..."),
    click.option("--target", help="One of the recipe's targets. Default: the one that suits this machine."),
    click.option("--hardware", help="Other hardware than the target's, such as h100x8 or v5e-8."),
    click.option("--nodes", type=click.IntRange(min=1), help="The number of machines."),
    click.option("--model", metavar="ID[@REV]|DIR", help="Another model, from the hub or a folder."),
    click.option(
        "--data", type=click.Path(path_type=Path), help="Other data: a file, a folder of splits, or a hub id."
    ),
]


def selection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds SELECTION to a command, which gets it as its first argument."""

    @functools.wraps(command)
    def with_selection(words: tuple[str, ...], **options: Any) -> Any:
        named = bool(words) and "=" not in words[0] and not words[0].startswith(("~", "+"))
        flags = {flag: options.pop(flag) for flag in ("target", "hardware", "nodes", "model", "data")}
        framework = options.pop("framework", None)
        if named and framework:
            raise refusal(
                "--framework", f"It takes the place of a recipe, and {words[0]} is one.", "Give one."
            )
        selection = Selection(
            words[0] if named else None, overrides=words[named:], framework=framework, **flags
        )
        return command(selection, **options)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_SELECTION), with_selection)


def site_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds a cluster's settings to a command, which gets them as `site_flags`."""

    @functools.wraps(command)
    def with_site(*arguments: Any, **options: Any) -> Any:
        flags = {name: options.pop(name) for name in _SITE}
        return command(*arguments, site_flags=flags, **options)

    decorated: Callable[..., Any] = with_site
    for name, settings in reversed(_SITE.items()):
        decorated = click.option(f"--{name.replace('_', '-')}", **settings)(decorated)
    return decorated


def recipe_job(selection: Selection) -> Job:
    """Resolve a selection that must name a recipe, and say which target it came to."""
    if selection.name is None:
        raise refusal("recipe", "No recipe is named.", "`recipe list` shows them.")
    return announced(resolve(selection))


def announced(job: Job) -> Job:
    if job.why:
        smoke = f" It is a smoke run of {job.model.name}." if job.hardware.kind == "cpu" else ""
        console.say(f"Taking {job}, as {job.why}.{smoke}")
    errata.announce(job)
    return job


def emit(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, default=str))


def problems_json(problems: Iterable[Problem]) -> dict[str, Any]:
    found = list(problems)
    return {"ok": not has_errors(found), "problems": [asdict(problem) for problem in found]}
