"""`python -m rl_recipes.tools.schemas`: the JSON Schemas of the stored formats."""

import json
from typing import Any

import click

from rl_recipes import formats
from rl_recipes.formats.schemas import json_schema
from rl_recipes.formats.site import SiteFile
from rl_recipes.images import digests, generated
from rl_recipes.images.image_file import ImageFile
from rl_recipes.jobs.recipe_file import RecipeFile
from rl_recipes.runs.record import Record
from rl_recipes.tools import evidence, locks, releases
from rl_recipes.tools.bench import memory_gate, results
from rl_recipes.tools.doctor import result as doctor

HAND_WRITTEN = {"recipe": RecipeFile, "image": ImageFile, "site": SiteFile}
"""Their schemas are committed in rl_recipes/formats, for editors and for `formats.load`."""
WRITTEN_BY_THE_RUNNER = {
    "baseline": memory_gate.Baseline,
    "benchmark": results.Result,
    "digests": digests.Digests,
    "doctor": doctor.Result,
    "evidence": evidence.EvidenceFile,
    "image-lock": generated.ImageLock,
    "recipe-lock": locks.RecipeLock,
    "released-lock": releases.ReleasedLock,
    "run": Record,
}


def schema(name: str) -> dict[str, Any]:
    if name in HAND_WRITTEN:
        return json_schema(HAND_WRITTEN[name], f"{name}.yaml", hand_written=True)
    return json_schema(WRITTEN_BY_THE_RUNNER[name], name)


@click.command()
@click.argument("name", required=False, type=click.Choice([*HAND_WRITTEN, *WRITTEN_BY_THE_RUNNER]))
def main(name: str | None) -> None:
    """Print one format's JSON Schema. With no name, regenerate the schemas in rl_recipes/formats."""
    if name:
        click.echo(json.dumps(schema(name), indent=2))
        return
    for each in HAND_WRITTEN:
        formats.schema_path(each).write_text(json.dumps(schema(each), indent=2) + "\n", encoding="utf-8")
        click.echo(f"Wrote {formats.schema_path(each)}.")


if __name__ == "__main__":
    main()
