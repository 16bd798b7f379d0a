"""images/digests.json in the working folder, which records the newest push of each image."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from rl_recipes import formats
from rl_recipes.images import Image


@dataclass(frozen=True)
class Push:
    tag: str
    reference: str
    """`REPOSITORY@sha256:DIGEST`."""


@dataclass(frozen=True)
class Digests:
    images: dict[str, Push] = field(default_factory=dict)
    """Under `NAME@vN`, or `NAME@vN for VARIANT`."""


def path() -> Path:
    return Path.cwd() / "images" / "digests.json"


def last_push(image: Image | str) -> Push | None:
    return _read().images.get(str(image))


def record(image: Image | str, tag: str, reference: str) -> None:
    images = _read().images | {str(image): Push(tag, reference)}
    formats.write(path(), asdict(Digests(dict(sorted(images.items())))))


def _read() -> Digests:
    fix = "Delete it and run `recipe image push`."
    return formats.read(Digests, path(), fix) if path().exists() else Digests()
