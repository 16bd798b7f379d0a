"""images/digests.json in the working folder: the newest push of each image."""

from pathlib import Path

from rl_recipes import formats
from rl_recipes.images import Image
from rl_trainer.metrics import write_atomically


def path() -> Path:
    return Path.cwd() / "images" / "digests.json"


def of(image: Image | str) -> dict[str, str]:
    """The `tag` that was pushed and its digest `reference`, or nothing."""
    return _all().get(str(image), {})


def current(image: Image | str, tag: str, registry: str | None) -> str | None:
    """The digest reference, if the push was of this tag, and to this registry where one is named."""
    entry = of(image)
    in_registry = entry.get("reference", "").startswith(f"{registry}/") or not registry
    return entry.get("reference") if in_registry and entry.get("tag") == tag else None


def record(image: Image | str, tag: str, reference: str) -> None:
    images = _all() | {str(image): {"tag": tag, "reference": reference}}
    path().parent.mkdir(exist_ok=True)
    write_atomically(path(), formats.to_json({"images": dict(sorted(images.items()))}))


def _all() -> dict[str, dict[str, str]]:
    fix = "Delete it and run `recipe image push`."
    return formats.read_json(path(), fix).get("images", {}) if path().exists() else {}
