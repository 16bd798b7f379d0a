"""An image with one more layer, for an engine that needs its own program inside the container.

The layer's packages have their own lock and folder, so the trainer's are exactly those of the image.
"""

from pathlib import Path

from docker import APIClient

from rl_recipes.base import console, hashing
from rl_recipes.formats.site import BuildSettings
from rl_recipes.images import Image, build, bundle, digests, dockerfile, engine, registry

NAMES = ("kinetic", "kuberay")


def context(image: Image, variant: str) -> dict[str, Path]:
    return {
        dockerfile.NAME: dockerfile.template_file(image, f"{variant}/Dockerfile"),
        dockerfile.TOOLS: dockerfile.template_file(image, dockerfile.TOOLS),
        "requirements.txt": dockerfile.template_file(image, f"{variant}/requirements.txt"),
    }


def tag(image: Image, variant: str, site: BuildSettings) -> str:
    if not variant:
        return build.tag(image, site)
    fingerprint = hashing.of_value([build.tag(image, site), bundle.digest(context(image, variant))])
    return f"{image.entry.name.lower()}-{variant}:{image.entry.version}-{fingerprint[:16]}"


def pinned(image: Image, variant: str, site: BuildSettings) -> str | None:
    """The digest reference that is known without asking anything."""
    if not variant:
        return registry.pinned(image, site)
    return digests.current(f"{image} for {variant}", tag(image, variant, site), site.registry)


def make(api: APIClient, image: Image, variant: str, site: BuildSettings, *, again: bool = False) -> str:
    """The container image's id. Its Dockerfile ends by trying what it has added."""
    name = f"rl-recipes/{tag(image, variant, site)}"
    if not again and (existing := engine.inspect(api, name)):
        console.say(f"{name} is already built.")
        return str(existing["Id"])
    arguments = {"BASE_IMAGE": registry.obtain(api, image, site)}
    console.say(f"Building {name}.")
    events = api.build(
        fileobj=build.archive(context(image, variant)),
        custom_context=True,
        buildargs=arguments | ({"INDEX_URL": site.index_url} if site.index_url else {}),
        network_mode=site.build_network,
        nocache=again,
        rm=True,
        forcerm=True,
        decode=True,
    )
    built = str(engine.follow(events, name, "Check the disk and the network.")["ID"])
    engine.name(api, built, name)
    return built


def push(api: APIClient, image: Image, variant: str, site: BuildSettings) -> str:
    key, named = f"{image} for {variant}", tag(image, variant, site)
    return registry.send(api, site, key, named, lambda: make(api, image, variant, site))
