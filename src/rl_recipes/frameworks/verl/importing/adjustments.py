"""Where a recipe is stricter than a verl command line: keys that verl ignores, and defaults left unstated."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rl_recipes.base import console
from rl_recipes.base.overrides import Override
from rl_recipes.base.problems import Problem
from rl_recipes.base.settings import COMMAND_LINE, Settings
from rl_recipes.frameworks import verl
from rl_recipes.frameworks.verl import rules
from rl_recipes.frameworks.verl.layout import CRITIC_UPDATE, Layout
from rl_recipes.frameworks.verl.rules import Rule, algorithm, ignored, rewards
from rl_recipes.jobs.job import Job


def without_ignored_keys(bare: Job) -> tuple[Job, list[str]]:
    """Drop the keys that verl ignores, as a recipe would obey or refuse them, and list their overrides."""
    left_out = []
    while problem := next(
        (each for each in _warnings(bare, rules.of(ignored)) if each.key in bare.declared), None
    ):
        key = problem.key
        left_out.append(str(Override(key, bare.declared[key])))
        console.say(
            f"Left out {left_out[-1]}, so that the recipe trains as the script did. {problem.message}"
        )
        bare = replace(bare, declared=bare.declared.without(key), settings=bare.settings.without(key))
        if key == CRITIC_UPDATE.micro_batch:  # verl asks for a size unless the batches are dynamic.
            bare = _with_setting(bare, CRITIC_UPDATE.dynamic, True)
    return bare, left_out


def with_required_keys(bare: Job) -> Job:
    """Add the settings that a recipe must state and a command line may leave out."""
    for problem in _warnings(bare, [rewards.filter_has_a_metric]):
        console.say(f"Added {Override(problem.key, rewards.WHOLE_REWARD)}, which the script had by default.")
        bare = _with_setting(bare, problem.key, rewards.WHOLE_REWARD)
    for problem in _warnings(bare, [algorithm.loss_has_a_fixed_scale]):
        added = Override(problem.key, algorithm.FIXED_SCALE)
        console.say(f"Added {added}, which changes the script's loss. {problem.message}")
        bare = _with_setting(bare, problem.key, algorithm.FIXED_SCALE)
    return bare


def _warnings(bare: Job, chosen: Iterable[Rule]) -> list[Problem]:
    found = rules.check(Layout(bare, verl.effective(bare)), chosen)
    return [problem for problem in found if problem.severity == "warning"]


def _with_setting(bare: Job, key: str, value: Any) -> Job:
    added = Settings.of({key: value}, COMMAND_LINE)
    return replace(bare, declared=bare.declared | added, settings=bare.settings | added)
