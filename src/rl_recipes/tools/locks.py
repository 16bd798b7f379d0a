"""`recipe.lock`, a fingerprint for each target, and `released.lock`, which freezes versions."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rl_recipes import checks, formats, images
from rl_recipes.base import catalog
from rl_recipes.base.catalog import Entry
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, Refused, refusal, refuse_errors
from rl_recipes.jobs import fingerprint, recipe, selection
from rl_trainer.metrics import write_atomically

Fingerprints = dict[str, str]
"""By target."""

_OWN_RELEASES = Path("recipes/released.lock")


def current(entry: Entry) -> Fingerprints:
    loaded = recipe.load(str(entry))
    return {
        name: fingerprint.of(selection.of_target(loaded, target)) for name, target in loaded.targets.items()
    }


def locked(entry: Entry) -> Fingerprints:
    path = entry.folder / "recipe.lock"
    fix = "Delete it and run `recipe lock`."
    targets = formats.read_json(path, fix).get("targets", {}) if path.exists() else {}
    if not isinstance(targets, dict):
        raise refusal(short(path), "Its `targets` is not a JSON object.", fix)
    return targets


def verify(entry: Entry) -> Iterator[Problem]:
    now, before = current(entry), locked(entry)
    if frozen := list(_changed_since_release(entry, now)):
        yield from frozen
    elif stale := [name for name in now | before if now.get(name) != before.get(name)]:
        message = f"The lock does not match the target(s) {', '.join(stale)}."
        yield Problem(key=str(entry), message=message, fix="Run `recipe lock`.", origin=short(entry.folder))


def write(entry: Entry) -> bool:
    """Lock a recipe that passes its checks, and say whether that changed the file."""
    now = current(entry)
    checked = [problem for problems in checks.check_recipe(str(entry)).values() for problem in problems]
    refuse_errors([*_changed_since_release(entry, now), *dict.fromkeys(checked)])
    if now == locked(entry):
        return False
    write_atomically(entry.folder / "recipe.lock", formats.to_json({"targets": now}))
    return True


def release(entry: Entry) -> None:
    write(entry)
    recipes = _released(_released_path(entry)) | {str(entry): locked(entry)}
    write_atomically(_released_path(entry), formats.to_json({"recipes": dict(sorted(recipes.items()))}))


def released_with(requirements: Path) -> list[str]:
    """The working folder's released recipes that have a target with this lock."""
    users = []
    for name, frozen in _released(_OWN_RELEASES).items():
        with suppress(Refused):  # Its own check reports a recipe that does not load.
            targets = [each for each in recipe.load(name).targets.values() if each.name in frozen]
            if any(images.load(each.image).requirements == requirements for each in targets):
                users.append(name)
    return users


def withdrawn() -> Iterator[Problem]:
    """Released versions that the working folder no longer has."""
    present = {str(entry) for entry in catalog.entries("recipe") if entry.is_local}
    for name in sorted(_released(_OWN_RELEASES).keys() - present):
        fix = f"Bring it back: `git restore --source REV recipes/{name.replace('@', '/')}`."
        yield Problem(key=name, origin=str(_OWN_RELEASES), message="This released version is gone.", fix=fix)


def _released_path(entry: Entry) -> Path:
    return entry.folder.parents[1] / _OWN_RELEASES.name


def _released(path: Path) -> dict[str, Fingerprints]:
    return formats.read_json(path, "Restore it from git.").get("recipes", {}) if path.exists() else {}


def _changed_since_release(entry: Entry, now: Fingerprints) -> Iterator[Problem]:
    """A released version may gain a target; those that it had must stay as they were."""
    frozen = _released(_released_path(entry)).get(str(entry), {})
    if changed := [name for name, value in frozen.items() if now.get(name) != value]:
        old, new = short(entry.folder), short(entry.folder.with_name(f"v{int(entry.version[1:]) + 1}"))
        yield Problem(
            key=str(entry),
            origin=short(_released_path(entry)),
            message=f"This version is released, and the target(s) {', '.join(changed)} changed.",
            fix=f"Put the change in a new version: `cp -r {old} {new} && git restore {old} && recipe lock`. "
            "A change to its task or image needs a new version of that too.",
        )
