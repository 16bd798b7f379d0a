"""`recipe list` and `recipe show`."""

from dataclasses import asdict
from typing import Any

import click

from rl_recipes.base import catalog, console
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Refused
from rl_recipes.cli import options
from rl_recipes.jobs import fingerprint, recipe, selection
from rl_recipes.tools import evidence
from rl_recipes.tools.evidence import Evidence


@click.command("list")
@options.json_option
def list_command(as_json: bool) -> None:
    """List the recipes, with their targets and the evidence for each."""
    recipes = []
    for entry in catalog.entries("recipe"):
        try:
            recipes.append(_describe(str(entry)))
        except Refused as refused:
            console.say(f"Leaving out {entry}, which does not load:")
            console.report(refused.problems)
    if as_json:
        options.emit(recipes)
        return
    for each in recipes:
        click.echo(_heading(each))
        rows = [(target["name"], target["model"]["id"], _evidence(target)) for target in each["targets"]]
        click.echo(console.table(rows, indent="  ") + "\n")


@click.command()
@click.argument("name")
@options.json_option
def show(name: str, as_json: bool) -> None:
    """Show what a recipe trains on each target, and what result to expect."""
    described = _describe(name)
    if as_json:
        options.emit(described)
        return
    click.echo(f"{_heading(described)}\nSettings: {described['folder']}/hparams.yaml")
    for target in described["targets"]:
        model = target["model"]
        unpinned = "" if model["id"].startswith("/") else " (unpinned)"
        facts = {
            "hardware": f"{target['hardware']}, {target['nodes']} node(s)",
            "image": target["image"],
            "model": model["id"] + (f"@{model['revision'][:8]}" if model["revision"] else unpinned),
            "data": target["data"],
            "expect": _expectation(target["expect"]),
            "evidence": _evidence(target),
            "fingerprint": target["fingerprint"][:16],
        }
        click.echo(f"\n--target {target['name']}\n{console.table(facts.items(), indent='  ')}")


def _describe(reference: str) -> dict[str, Any]:
    loaded = recipe.load(reference)
    targets = []
    for target in loaded.targets.values():
        job = selection.of_target(loaded, target)
        known = evidence.of(job)
        targets.append(
            {
                "name": target.name,
                "evidence": known.level,
                "stale": known.stale,
                "hardware": job.hardware.name,
                "nodes": job.hardware.nodes,
                "image": str(job.image),
                "model": {"id": job.model.id, "revision": job.model.revision},
                "data": str(job.data),
                "expect": asdict(target.expect) if target.expect else None,
                "fingerprint": fingerprint.of(job),
            }
        )
    return {
        "name": loaded.entry.name,
        "version": loaded.entry.version,
        "framework": loaded.framework,
        "description": loaded.description,
        "folder": short(loaded.entry.folder),
        "targets": targets,
    }


def _heading(described: dict[str, Any]) -> str:
    return (
        click.style(f"{described['name']}@{described['version']}", bold=True)
        + f"  {described['description']}"
    )


def _evidence(target: dict[str, Any]) -> str:
    return str(Evidence(target["evidence"], target["stale"]))


def _expectation(expect: dict[str, Any] | None) -> str:
    if expect is None:
        return "nothing stated"
    score = [f"{expect['metric']} at least {expect['at_least']}"] if expect["metric"] else []
    steps = [f"{expect['steps']} steps"] if expect["steps"] else []
    return f"{' after '.join(score + steps)} ({expect['source']})".strip()
