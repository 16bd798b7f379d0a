"""What scores a response in a verl job, and what can be known of its results before a run."""

from contextlib import suppress

from rl_recipes.base.problems import Refused
from rl_recipes.frameworks.verl import agents, paths
from rl_recipes.frameworks.verl.config import MANAGER, ROLLOUT
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.inputs.data import modules
from rl_recipes.inputs.reward import returns
from rl_recipes.inputs.reward.returns import Returns

MANAGERS = ("dapo", "gdpo", "naive", "rate_limited", "remote")
REWARD_MODEL = "reward.reward_model"

DAPO_SCORER = Returns(keys=frozenset({"score", "acc", "pred"}))
"""Of verl's own scorers, only the one for DAPO's maths returns more than a number."""


def has_verls_manager(layout: Layout) -> bool:
    return layout.config[f"{MANAGER}.source"] == "register" and layout.config[f"{MANAGER}.name"] in MANAGERS


def has_verls_loop(layout: Layout) -> bool:
    """An agent loop of the user's, like an environment, may score its own responses."""
    return not layout.config[f"{ROLLOUT}.agent.agent_loop_config_path"]


def model_scores_alone(layout: Layout) -> bool:
    """With no reward function, verl asks the reward model itself, and its reward manager never runs."""
    return bool(layout.config[f"{REWARD_MODEL}.enable"]) and layout.config[paths.REWARD_KEY] is None


def uses_verls_scorers(layout: Layout) -> bool:
    is_usual = has_verls_manager(layout) and has_verls_loop(layout)
    return is_usual and not layout.config[paths.REWARD_KEY] and not model_scores_alone(layout)


def reward_returns(layout: Layout) -> Returns | None:
    """Read from its source what the reward returns, or return None if only running it would tell."""
    job = layout.job
    if uses_verls_scorers(layout):
        return DAPO_SCORER | Returns(number=True)
    if agents.is_multi_turn(job) or not (has_verls_manager(layout) and has_verls_loop(layout)):
        return None
    with suppress(Refused, OSError):  # The checks of the user's files report these.
        reward = paths.configured_io(job).reward
        if job.recipe and (file := job.recipe.task_files.get(f"{reward.module}.py")):
            return returns.of(file, reward.function, job.recipe.task_files)
        if reward.file:
            return returns.of(reward.file, reward.function, modules.carried(reward.file))
    return None
