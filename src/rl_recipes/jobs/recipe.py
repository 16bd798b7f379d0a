"""A recipe as its files give it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_recipes import formats
from rl_recipes.base import catalog, documents, hardware
from rl_recipes.base.documents import Document
from rl_recipes.base.problems import Problem, Refused, refusal
from rl_recipes.base.settings import Settings
from rl_recipes.inputs import models
from rl_recipes.inputs.data import sources
from rl_recipes.inputs.models import Model, Shape
from rl_recipes.jobs import frameworks
from rl_recipes.jobs.job import Recipe, Target
from rl_recipes.jobs.recipe_file import Expectation

# A task's code, and the text files that it may read from beside itself.
_CARRIED = (".py", ".json", ".jsonl", ".csv", ".tsv", ".txt", ".yaml", ".yml", ".toml", ".j2", ".jinja")
_THE_RUNNERS = ("recipe.yaml", "hparams.yaml", "evidence.json")


def load(reference: str) -> Recipe:
    entry = catalog.find("recipe", reference)
    document, hparams = _read_both(entry.folder)
    tree = document.tree
    framework = frameworks.load(tree["framework"], document.origin("framework"))
    settings = hparams.settings()
    return Recipe(
        entry=entry,
        description=tree.get("description", ""),
        framework=tree["framework"],
        task_files=_task_files(document, required=framework.REWARD_KEY not in settings),
        secrets=tuple(tree.get("secrets", ())),
        hparams=settings,
        targets={name: _target(document, name, settings) for name in tree["targets"]},
    )


def _read_both(folder: Path) -> tuple[Document, Document]:
    """So that a mistake in one file does not hide those in the other."""
    problems: list[Problem] = []
    try:
        document = formats.load(folder / "recipe.yaml", "recipe")
    except Refused as refused:
        problems += refused.problems
    try:
        hparams = documents.load(folder / "hparams.yaml")
    except Refused as refused:
        problems += refused.problems
    if problems:
        raise Refused(*problems)
    return document, hparams


def _task_files(document: Document, *, required: bool) -> dict[str, Path]:
    folders = [document.path.parent]
    if shared := document.tree.get("task"):
        folders.insert(0, catalog.find("task", shared, document.origin("task")).folder)
    found = (path for folder in folders for path in sorted(folder.glob("[!.]*")))
    files = {path.name: path for path in found if path.suffix in _CARRIED and path.name not in _THE_RUNNERS}
    if required and "task.py" not in files:
        fix = "Name a shared one, as in `task: gsm8k@v1`, or put a task.py beside recipe.yaml."
        raise refusal("task", "The recipe has no task.", fix, document.origin("task"))
    return files


def _target(document: Document, name: str, hparams: Settings) -> Target:
    own = document.tree["targets"][name]
    tree = document.tree | own
    folder = document.path.parent

    def origin(key: str) -> str:
        return document.origin(f"targets.{name}.{key}" if key in own else key)

    framework, overrides = frameworks.load(tree["framework"]), document.settings("targets", name, "overrides")
    for key, stand_ins in [("model", [framework.MODEL_KEY]), ("data", framework.DATA_KEYS)]:
        if key not in tree and not any(each in hparams or each in overrides for each in stand_ins):
            fix = "Add it, as docs/recipes.md shows" + "".join(f", or set {each}" for each in stand_ins[:1])
            raise refusal(key, "It is missing.", f"{fix}.", origin(key))
    return Target(
        name=name,
        hardware=hardware.parse(own["hardware"], own.get("nodes"), origin("hardware")),
        image=own["image"],
        image_origin=origin("image"),
        model=_model(tree["model"], folder, origin("model")) if "model" in tree else Model("unnamed"),
        data=sources.parse(tree["data"], folder) if "data" in tree else None,
        overrides=overrides,
        expect=Expectation(**tree["expect"]) if "expect" in tree else None,
    )


def _model(tree: Mapping[str, Any], folder: Path, origin: str) -> Model:
    model = models.parse(tree["id"], folder, origin)
    return replace(
        model,
        revision=tree.get("revision", model.revision),
        gated=tree.get("gated", model.gated),
        shape=Shape(**tree["shape"]) if "shape" in tree else None,
    )
