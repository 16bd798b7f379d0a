"""The reward must be one that verl can compute, and must return what the other settings ask of it."""

from collections.abc import Iterator

from rl_recipes.base.problems import Problem, either
from rl_recipes.frameworks.verl import scoring
from rl_recipes.frameworks.verl.config import MANAGER, Config
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.paths import REWARD, REWARD_KEY
from rl_recipes.frameworks.verl.rules import overlong
from rl_recipes.frameworks.verl.rules.wording import count, suggest
from rl_recipes.frameworks.verl.scoring import REWARD_MODEL
from rl_recipes.inputs.reward.returns import Returns

FILTER = "algorithm.filter_groups.enable"
METRIC = "algorithm.filter_groups.metric"
WHOLE_REWARD = "reward"
"""The metric that stands for the reward itself, whatever the function returns."""
POOL = f"{REWARD_MODEL}.enable_resource_pool"


def result_has_a_score(layout: Layout, config: Config) -> Iterator[Problem]:
    result = scoring.reward_returns(layout)
    if result and not result.number and "score" not in result.keys:
        message = f"{config[f'{REWARD}.name']} returns a dict, and none that it returns has a score."
        yield Problem(key="reward", message=message, fix='Return the reward under "score".')


def filter_has_a_metric(layout: Layout, config: Config) -> Iterator[Problem]:
    if not filters_groups(layout):
        return
    fix = f"{suggest({METRIC: WHOLE_REWARD})} Or name a key that the reward returns, as DAPO does with acc."
    if not config[METRIC]:
        yield config.problem(METRIC, "filter_groups needs a metric, and verl stops without one.", fix)
    elif METRIC not in config.settings:
        message = (
            "filter_groups is on, and no metric is named. verl would go by the whole reward, so any partial "
            "credit or length penalty would keep a group whose answers are all wrong."
        )
        yield config.problem(METRIC, message, fix, "error" if layout.job.recipe else "warning")


def filter_metric_is_returned(layout: Layout, config: Config) -> Iterator[Problem]:
    metric = config[METRIC]
    if not filters_groups(layout) or metric in (None, "", WHOLE_REWARD):
        return
    result = scoring.reward_returns(layout)
    if result and metric not in (known := _metrics(config, result)):
        yield config.problem(
            METRIC,
            f"filter_groups goes by {metric}, which the reward does not return, so verl would stop.",
            f"{suggest({METRIC: WHOLE_REWARD})} Here it can be {either([WHOLE_REWARD, *sorted(known)])}.",
        )


def filter_has_rewards_in_time(layout: Layout, config: Config) -> Iterator[Problem]:
    if filters_groups(layout) and config[f"{REWARD_MODEL}.enable"] and not config[POOL]:
        message = (
            "filter_groups needs each reward while it samples, and a reward model on the trainer's GPUs "
            "scores only afterwards."
        )
        yield config.problem(FILTER, message, f"{suggest({FILTER: False})} Or set {POOL}=true.")


def gdpo_keys_are_returned(layout: Layout, config: Config) -> Iterator[Problem]:
    key, weights = "algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"
    if config["algorithm.adv_estimator"] != "gdpo" or not (names := config[key]):
        return
    if config[weights] is not None and len(config[weights]) != len(names):
        message = f"There are {count(len(config[weights]), 'weight')} for {count(len(names), 'reward key')}."
        yield config.problem(weights, message, f"{suggest({weights: None})} Or give one for each key.")
    if result := scoring.reward_returns(layout):
        known = sorted(_metrics(config, result))
        if missing := [name for name in names if name not in known]:
            message = f"The reward does not return {either(missing)}, so the first step would fail."
            yield config.problem(key, message, f"Name only what it returns: {', '.join(known) or 'nothing'}.")


def own_manager_is_named(config: Config) -> Iterator[Problem]:
    path, name = f"{MANAGER}.module.path", f"{MANAGER}.name"
    if config[f"{MANAGER}.source"] != "importlib":
        return
    if not config[path]:
        message = "With source=importlib, verl loads the reward manager from this file, which is not named."
        yield config.problem(path, message, "Set it to the file that defines your manager.")
    elif name not in config.settings:
        message = f"verl looks in {config[path]} for a class called {config[name]}, and ignores module.name."
        yield config.problem(name, message, "Set it to the name of your manager's class.")


def reward_model_can_score(layout: Layout, config: Config) -> Iterator[Problem]:
    if not config[f"{REWARD_MODEL}.enable"]:
        return
    if not config[key := f"{REWARD_MODEL}.model_path"]:
        yield config.problem(
            key, "The reward model is on, and is not named.", "Set it to the model's folder."
        )
    if scoring.model_scores_alone(layout):
        if config[POOL] and scoring.has_verls_loop(layout):
            message = (
                "With a pool of its own and no reward function, the reward model's result lacks the "
                "reward_extra_info that verl's agent loop reads, so every rollout would fail."
            )
            fix = f"{suggest({POOL: False})} Or name a reward function that asks the model."
            yield config.problem(POOL, message, fix)
    elif not config[POOL] and config["trainer.use_v1"] and scoring.has_verls_manager(layout):
        message = (
            "With a reward model on the trainer's GPUs, verl's default trainer gives the reward function "
            "no data_source or ground truth, so the first step would fail."
        )
        fix = f"{suggest({'trainer.use_v1': False})} Or set {REWARD_KEY}=null to use the model's score alone."
        yield config.problem(f"{REWARD_MODEL}.enable", message, fix)


def filters_groups(layout: Layout) -> bool:
    """Tell whether verl's own sampler drops groups. A user's sampler reads these keys as it likes."""
    config = layout.config
    is_own = config["trainer.v1.sampler.custom_sampler.path"]
    return bool(config[FILTER] and config["trainer.use_v1"] and not is_own)


def _metrics(config: Config, result: Returns) -> set[str]:
    """verl's reward managers record a dict's entries under their keys, and a plain number as `acc`."""
    logs_penalty = config.get(overlong.ENABLE) and config.get(overlong.LOG)
    penalty = ["overlong", "overlong_reward"] if logs_penalty else []
    return {*result.keys, *(["acc"] if result.number else []), *penalty}
