"""An image's Dockerfile, its build context, and the fingerprint of both."""

import functools
import re
from pathlib import Path

import jinja2

from rl_recipes import bundle, catalog, hashing
from rl_recipes.documents import short
from rl_recipes.image import Image, requirements
from rl_recipes.problems import refusal

NAME = "Dockerfile"
TEMPLATE = "Dockerfile.j2"
TOOLS = "build-tools.txt"


def path(image: Image) -> Path:
    return image.entry.folder / NAME


def template_file(image: Image, name: str) -> Path:
    """The one in the image's own repository, or else the shipped one."""
    own = image.entry.folder.parents[1] / "templates" / name
    return own if own.exists() else catalog.SHIPPED / "images/templates" / name


def render(image: Image) -> str:
    _require_base(image)
    urls = {name: pin for name, pin in image.packages.items() if "://" in pin}
    from_source = [name for name, url in urls.items() if not re.search(r"\.whl($|[#?])", url)]
    template = template_file(image, TEMPLATE)
    try:
        return _compiled(template.read_text(encoding="utf-8-sig")).render(
            image=image,
            container=image.container,
            hash_option=requirements.hash_option(image.lock),
            source_packages=sorted({*image.container.source_packages, *from_source}),
        )
    except jinja2.TemplateError as error:
        origin = f"{short(template)}:{getattr(error, 'lineno', 1)}"
        raise refusal(
            TEMPLATE, f"It does not render: {error.message}.", "Mend the template.", origin
        ) from None


def context(image: Image) -> dict[str, Path]:
    """Path in the build context -> source file. Nothing else of a repository reaches the engine."""
    code = {f"code/{name}": source for name, source in bundle.trainer_files(image.framework).items()}
    return {
        NAME: path(image),
        TOOLS: template_file(image, TOOLS),
        requirements.LOCKED: image.requirements,
        **code,
    }


def fingerprint(image: Image) -> str:
    """Of all that goes into the container. It is the same in a checkout and in an installed package."""
    if image.prebuilt:
        return image.lock_hash
    _require_base(image)
    files = context(image)
    del files[requirements.LOCKED]
    if not path(image).exists():
        raise refusal("image", f"{short(path(image))} is missing.", "Run `recipe lock` to generate it.")
    return hashing.of_value([bundle.digest(files), image.lock_hash])


def _require_base(image: Image) -> None:
    if not image.container.base:
        fix = "Name one by digest, or name an image to add to, as in `extends: verl-cuda@v1`."
        raise refusal("base", "A container needs a base.", fix, short(image.entry.folder / "image.yaml"))


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["quoted"] = _quoted
    return jinja.from_string(template)


def _quoted(text: str) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", " ".join(text.splitlines())) + '"'
