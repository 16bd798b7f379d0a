"""Starts a recipe in ./recipes. It is checked and locked, or else nothing is left behind."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rl_recipes import checks
from rl_recipes.base import catalog, console
from rl_recipes.base.problems import Problem, Refused, has_errors, refusal
from rl_recipes.jobs.draft import Draft
from rl_recipes.tools import locks


def folder_for(name: str, commands: list[str]) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        fix = "Begin with the recipe's name, in letters, digits, dots, - and _."
        raise refusal("name", f"{name!r} cannot be the name of a recipe.", fix)
    home = Path.cwd() / "recipes" / name
    if home.exists() or name in {entry.name for entry in catalog.entries("recipe")}:
        raise refusal("name", f"There is a recipe called {name} already.", "Choose another name.")
    if name in commands:
        raise refusal("name", f"`recipe {name}` is a command.", "Choose another name.")
    return home / "v1"


def create(draft: Draft) -> list[Problem]:
    """Returns the warnings. A target that the user did not ask for is left out if it fails its checks."""
    home, name = draft.folder.parent, draft.folder.parent.name
    home.mkdir(parents=True)
    try:
        draft.write()
        found = {subject.rpartition(" ")[2]: each for subject, each in checks.check_recipe(name).items()}
        failed = [target for target, problems in found.items() if has_errors(problems)]
        if needed := [each for each in failed if each not in draft.optional or len(failed) == len(found)]:
            raise Refused(*dict.fromkeys(_without_lines(found[needed[0]], draft.folder)))
        for target in failed:
            first = found.pop(target)[0]
            console.say(f"Left out the target {target}, for {first.key}: {first.message}")
            del draft.recipe["targets"][target]
        draft.write()
        locks.write(catalog.find("recipe", name))
    except BaseException:
        shutil.rmtree(home)
        with suppress(OSError):
            home.parent.rmdir()
        raise
    return list(dict.fromkeys(problem for problems in found.values() for problem in problems))


def _without_lines(problems: list[Problem], folder: Path) -> Iterator[Problem]:
    """The files that these point into are about to be removed."""
    prefix = str(folder.relative_to(Path.cwd()))
    for problem in problems:
        is_setting = (problem.origin or "").startswith((f"{prefix}/recipe.yaml", f"{prefix}/hparams.yaml"))
        yield replace(problem, origin=None) if is_setting else problem
