"""`recipe image render|build|push`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from docker import APIClient

from rl_recipes.base import catalog, console
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, refusal
from rl_recipes.cli import options
from rl_recipes.formats.site import BuildSettings, build_settings, flags_of
from rl_recipes.images import (
    Image,
    build,
    dockerfile,
    engine,
    generated,
    layers,
    load,
    registry,
    variants,
)

_names = click.argument("names", nargs=-1, metavar="[NAME[@vN]]...")
_variant = click.option(
    "--for",
    "variant",
    type=click.Choice(variants.NAMES),
    default=None,
    help="Add the layer that this launcher needs.",
)


def _site_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the site's flags to a command, and makes a failure in the engine exit with status 1."""

    @functools.wraps(command)
    def with_site(**given: Any) -> Any:
        flags = {name: given.pop(name) for name in flags_of(BuildSettings)}
        try:
            return command(build_settings(**flags), **given)
        except engine.Failed as failed:
            if given["as_json"]:
                options.emit(options.problems_json(failed.problems))
            console.report(failed.problems)
            return 1

    decorated: Callable[..., Any] = with_site
    for name, flag in reversed(flags_of(BuildSettings).items()):
        about = f"{flag.description} Or RECIPE_{name.upper()}."
        decorated = click.option(f"--{name.replace('_', '-')}", help=about)(decorated)
    return decorated


@click.group("image")
def group() -> None:
    """Render, build and push containers. With no name, each takes every image in ./images."""


@group.command("render")
@_names
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the build context, for another builder.",
)
@options.json_option
def _render(names: tuple[str, ...], output: Path | None, as_json: bool) -> None:
    """Write Dockerfiles from their templates, and print the named ones."""
    images = _images(names)
    if output and (len(images) != 1 or (output.exists() and any(output.iterdir()))):
        raise refusal("--output", "It takes one image, and an empty folder.", "Name both.")
    for image in images:
        for path in generated.render(image) if image.entry.is_local else ():
            console.say(f"Wrote {short(path)}.")
    if output:
        build.require_fresh(images[0])
        dockerfile.write_context(images[0], output)
    if as_json:
        options.emit([{"image": str(image), "dockerfile": dockerfile.render(image)} for image in images])
    elif output or not names:
        click.echo(f"The build context is in {output}." if output else "The Dockerfiles are up to date.")
    else:
        click.echo("\n".join(map(dockerfile.render, images)), nl=False)


@group.command("build")
@_names
@click.option("--again", is_flag=True, help="Build even what exists, with no cached layer.")
@_variant
@_site_options
@options.json_option
def _build(
    here: BuildSettings, names: tuple[str, ...], again: bool, variant: str | None, as_json: bool
) -> None:
    """Build containers that the engine does not have, and test their imports."""
    images = _images(names)
    with engine.connect() as api:
        make = functools.partial(variants.make, variant=variant) if variant else build.build
        _show(
            [_facts(api, each, variant, here, make(api, each, site=here, again=again)) for each in images],
            as_json,
        )


@group.command("push")
@_names
@_variant
@_site_options
@options.json_option
def _push(here: BuildSettings, names: tuple[str, ...], variant: str | None, as_json: bool) -> None:
    """Build and push containers that the registry does not have, and record their digests."""
    images = _images(names)
    if not here.registry:
        raise refusal("--registry", "No registry is named.", "Give --registry, or set RECIPE_REGISTRY.")
    with engine.connect() as api:
        push = functools.partial(variants.push, variant=variant) if variant else registry.push
        _show([_facts(api, each, variant, here, push(api, each, site=here)) for each in images], as_json)


def _images(names: tuple[str, ...]) -> list[Image]:
    if not names:
        local = [load(str(entry)) for entry in catalog.entries("image") if entry.is_local]
        if buildable := [image for image in local if image.container.base and not image.prebuilt]:
            return buildable
        shipped = ", ".join(dict.fromkeys(entry.name for entry in catalog.entries("image")))
        raise refusal("image", "./images holds none to build.", f"Name one: {shipped}.")
    images = [load(name) for name in names]
    if prebuilt := [image for image in images if image.prebuilt]:
        raise refusal("image", f"{prebuilt[0]} is prebuilt.", "Use it as it is, with `--on docker`.")
    return images


def _facts(
    api: APIClient, image: Image, variant: str | None, here: BuildSettings, reference: str
) -> dict[str, Any]:
    """The sizes are unknown if only the registry has the container."""
    found = engine.inspect(api, reference)
    layers_gib = engine.layers_gib(api, reference) if found else None
    if layers_gib and max(layers_gib) > layers.LIMIT_GIB:
        message = f"It has a layer of {max(layers_gib):.1f} GiB, which is pushed and pulled in one piece."
        fix = f"Keep each within {layers.LIMIT_GIB} GiB, by naming packages under `layers` in image.yaml."
        console.report([Problem(key=str(image), message=message, fix=fix, severity="warning")])
    return {
        "image": str(image),
        "tag": variants.tag(image, variant or "", here),
        "reference": reference,
        "size_gib": round(found["Size"] / 2**30, 2) if found else None,
        "layers_gib": layers_gib,
    }


def _show(results: list[dict[str, Any]], as_json: bool) -> None:
    rows = [
        [each["tag"], f"{each['size_gib']} GiB" if each["size_gib"] else "", each["reference"]]
        for each in results
    ]
    options.emit(results) if as_json else click.echo(console.table(rows))
