"""Checks of what a user brings to a recipe: that the files are there, and that the reward can be called."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, either, refusal
from rl_recipes.base.settings import COMMAND_LINE
from rl_recipes.inputs.data import modules
from rl_recipes.inputs.data.sources import ConfiguredFiles
from rl_recipes.jobs import frameworks
from rl_recipes.jobs.job import Job

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def missing_files(job: Job, *, lenient: bool = False) -> Iterator[Problem]:
    """Report the named files that are not here. `lenient` only warns of those that a recipe names."""
    framework = frameworks.load(job.framework)
    paths: dict[str | None, Sequence[Path | None]] = {
        framework.MODEL_KEY: [job.model.folder],
        framework.REWARD_KEY: [framework.configured_io(job).reward.file],
    }
    if isinstance(job.data, ConfiguredFiles):
        paths |= zip(framework.DATA_KEYS, (job.data.train, job.data.validation), strict=True)
    for key, wanted in paths.items():
        exists = Path.is_dir if key == framework.MODEL_KEY else Path.is_file
        if key and (missing := [short(path) for path in wanted if path and not exists(path)]):
            message = f"There is no {either(missing)} here."
            if lenient and job.settings.origins[key] != COMMAND_LINE:
                fix = "A run needs it. Once it is there, run `recipe lock` to record its hash."
                yield job.settings.problem(key, message, fix, "warning")
            else:
                yield job.settings.problem(key, message, "Put it there, or correct the path.")


def require_reward(job: Job, task: ModuleType) -> None:
    """Refuse a reward that the trainer could not call, which it would find only after a rollout."""
    reward = frameworks.load(job.framework).configured_io(job).reward
    if not (file := job.recipe and job.recipe.task_files.get(f"{reward.module}.py")):
        return
    if reward.module == "task":
        function = getattr(task, reward.function, None)
        signature = inspect.signature(function) if callable(function) else None
    else:  # It may import the trainer's packages, so it is not run.
        signature = modules.signature(file, reward.function)
    if signature is None:
        raise refusal("task", f"It has no function {reward.function}.", "Correct the name.", short(file))
    try:
        signature.bind(**dict.fromkeys([*_ARGUMENTS, *reward.kwargs]))
    except TypeError as error:
        given = ", ".join([*_ARGUMENTS, *reward.kwargs])
        message = f"The trainer calls {reward.function} with {given}, all by name. That fails: {error}."
        fix = "Give it those parameters" + (", or remove reward_kwargs." if reward.kwargs else ".")
        raise refusal("task", message, fix, short(file)) from None
