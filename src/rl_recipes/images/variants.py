"""Builds and pushes an image, or a variant: the image with one more layer, for a launcher's own program.

Each folder of images/templates is a variant. Its packages have their own lock and folder, so the trainer's
are exactly those of the image. Where `variant` is empty, these functions take the image itself.
"""

from pathlib import Path

from docker import APIClient

from rl_recipes.base import catalog, hashing
from rl_recipes.formats.site import BuildSettings
from rl_recipes.images import Image, build, bundle, digests, dockerfile, engine, registry, requirements

NAMES = sorted(path.parent.name for path in catalog.SHIPPED.glob(f"images/templates/*/{dockerfile.NAME}"))


def context(image: Image, variant: str) -> dict[str, Path]:
    """Map each path in the variant's build context to its source file."""
    own = {
        name: dockerfile.template_file(image, f"{variant}/{name}")
        for name in (dockerfile.NAME, requirements.LOCKED)
    }
    return own | {dockerfile.TOOLS: dockerfile.template_file(image, dockerfile.TOOLS)}


def tag(image: Image, variant: str, site: BuildSettings) -> str:
    if not variant:
        return build.tag(image, site)
    fingerprint = hashing.of_value([build.tag(image, site), bundle.digest(context(image, variant))])
    return f"{image.entry.name.lower()}-{variant}:{image.entry.version}-{fingerprint[:16]}"


def pinned(image: Image, variant: str, site: BuildSettings) -> str | None:
    """Return the digest reference, if it is known without asking an engine or a registry."""
    if not variant:
        return registry.pinned(image, site)
    return digests.current(f"{image} for {variant}", tag(image, variant, site), site.registry)


def make(api: APIClient, image: Image, variant: str, site: BuildSettings, *, no_cache: bool = False) -> str:
    """Build the container unless the engine has it, and return its id."""
    if not variant:
        return build.build(api, image, site, no_cache=no_cache)
    name = f"rl-recipes/{tag(image, variant, site)}"
    if not no_cache and (existing := build.existing_id(api, name)):
        return existing
    arguments = {"BASE_IMAGE": registry.obtain(api, image, site)}
    # The variant's Dockerfile ends by trying what it has added, so there are no imports to test.
    built = build.run(api, name, context(image, variant), arguments, site, nocache=no_cache)
    engine.add_tag(api, built, name)
    return built


def push(api: APIClient, image: Image, variant: str, site: BuildSettings) -> str:
    """Build and push the container unless the registry has it. Record its digest reference, and return it."""
    if not variant:
        build.require_fresh(image)
    key = f"{image} for {variant}" if variant else str(image)
    return registry.push(api, site, key, tag(image, variant, site), lambda: make(api, image, variant, site))
