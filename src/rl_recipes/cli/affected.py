from pathlib import Path

import click

from rl_recipes.base import console
from rl_recipes.cli import options
from rl_recipes.tools import graph
from rl_recipes.tools.graph import history
from rl_recipes.tools.graph.declare import Graph


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option(
    "--since", metavar="REV", help="Compare fingerprints with this commit. Default, with no PATH: HEAD."
)
@options.json_option
def affected(paths: tuple[Path, ...], since: str | None, as_json: bool) -> None:
    """Name the images, recipes and benchmarks that a change touches.

    With --since, those whose fingerprint has changed. With paths, those that an edit to them could change.
    """
    nodes = Graph().nodes()
    touched = set(graph.depending_on(nodes, [path.resolve() for path in paths]))
    if since or not paths:
        touched.update(graph.changed(nodes, history.fingerprints_at(since or "HEAD")))

    def names_of(kind: str) -> list[str]:
        return sorted(node.name for node in touched if node.kind == kind)

    answer = {
        "images": names_of("image"),
        "recipes": sorted({name.partition(":")[0] for name in names_of("target")}),
        "targets": names_of("target"),
        "benchmarks": names_of("benchmark"),
    }
    rows = [(kind, name) for kind in ("image", "target", "benchmark") for name in names_of(kind)]
    options.emit(answer) if as_json else click.echo(console.table(rows) or "Nothing is affected.")
