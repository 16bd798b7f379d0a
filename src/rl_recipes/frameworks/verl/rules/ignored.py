"""Keys that verl accepts and then does not act on, where the user would believe that it did.

In a recipe each is an error. A bare command line runs as verl would run it, so there each is a warning.
Every problem here names the ignored key, which `recipe new` then leaves out.
"""

from collections.abc import Iterator

from rl_recipes.base import schema
from rl_recipes.base.problems import Problem, show
from rl_recipes.frameworks.verl.config import ACTOR, ROLLOUT, Config
from rl_recipes.frameworks.verl.layout import CRITIC_ENGINE_UPDATE, CRITIC_UPDATE, CRITIC_VALUES, Layout
from rl_recipes.frameworks.verl.rules.algorithm import CORRECTION
from rl_recipes.frameworks.verl.rules.ignored_keys import IgnoredKey
from rl_recipes.frameworks.verl.rules.wording import leaf, suggest
from rl_recipes.frameworks.verl.shadowed_keys import SHADOWED, ShadowedKey, is_passed_over

LOSS = f"{ACTOR}.policy_loss"
_WEIGHTS = ("rollout_is", "rollout_is_threshold", "rollout_is_batch_normalize")
_REJECTION = ("rollout_rs", "rollout_rs_threshold")


def setting_is_not_shadowed(layout: Layout, config: Config, shadow: ShadowedKey) -> Iterator[Problem]:
    declared, key = layout.job.declared, shadow.key
    if not is_passed_over(config, shadow, declared):
        return
    if _has_its_role(layout, key) and config["model_engine"] == "dp":
        alike = (each for each in SHADOWED if each.key == key)
        winners = [each.winner for each in alike if is_passed_over(config, each, declared)]
        # Where the runner has linked a winner to another key, that key is the one to change.
        changes = {config.source(each) if layout.job.recipe else each: config[key] for each in winners}
        actual = show(config[shadow.winner])
        message = f"verl does not read this {leaf(key)}. It reads {shadow.winner}, which is {actual}."
        yield _ignored_problem(
            layout, key, message, f"{suggest(changes)} Or remove {config.setter(key, declared)}."
        )


def setting_is_read(layout: Layout, config: Config, ignored: IgnoredKey) -> Iterator[Problem]:
    key = ignored.key
    if key not in config.settings or not _has_its_role(layout, key):
        return
    default = schema.trail(layout.job.image.schema, key)[-1].get("default")
    if config[key] != default and ignored.when(layout):
        message = f"This {leaf(key)} has no effect. {ignored.why}"
        yield _ignored_problem(layout, key, message, f"{suggest({key: default})} {ignored.advice}".strip())


def validation_samples_as_asked(layout: Layout, config: Config) -> Iterator[Problem]:
    key, temperature = f"{ROLLOUT}.val_kwargs.do_sample", f"{ROLLOUT}.val_kwargs.temperature"
    if key in config.settings and config[key] != (config[temperature] > 0):
        outcome = "is greedy" if config[key] else "samples"
        message = (
            f"verl does not read do_sample. At a temperature of {config[temperature]}, validation {outcome}."
        )
        yield _ignored_problem(layout, key, message, suggest({temperature: 1.0 if config[key] else 0}))


def correction_reaches_the_loss(layout: Layout, config: Config) -> Iterator[Problem]:
    """In bypass mode the correction is the loss's work, and the workers read it from the actor's section."""
    reinforces = config[f"{CORRECTION}.loss_type"] == "reinforce"
    rejects = config[f"{CORRECTION}.bypass_mode"] and config[f"{CORRECTION}.rollout_rs"]
    names = [*(("loss_type", *_WEIGHTS) if reinforces else ()), *(_REJECTION if rejects else ())]
    wanted = {f"{LOSS}.rollout_correction.{name}": config[f"{CORRECTION}.{name}"] for name in names}
    asked = {key: value for key, value in wanted.items() if f"{CORRECTION}.{leaf(key)}" in config.settings}
    has_loss = config[f"{LOSS}.loss_mode"] == "bypass_mode"
    if lost := [key for key, value in asked.items() if not has_loss or config.get(key) != value]:
        message = (
            f"verl does not pass this {leaf(lost[0])} on to the actor's loss, which has keys of its own."
        )
        changes = {f"{CORRECTION}.bypass_mode": True, f"{LOSS}.loss_mode": "bypass_mode", **wanted}
        yield _ignored_problem(layout, f"{CORRECTION}.{leaf(lost[0])}", message, suggest(changes))


def critic_batches_as_asked(layout: Layout, config: Config) -> Iterator[Problem]:
    engine = CRITIC_ENGINE_UPDATE
    is_static = layout.has_critic and not config[CRITIC_UPDATE.dynamic]
    if not is_static or not (micro := config[CRITIC_UPDATE.micro_batch]):
        return
    if config[engine.dynamic]:
        outcome = f"packs {config[engine.token_budget]} tokens into each micro-batch"
    elif config[engine.micro_batch] not in (micro, None):
        outcome = f"takes {config[engine.micro_batch]} samples at a time"
    else:
        return
    message = f"verl does not pass this size to the critic's engine, which {outcome} instead."
    sizes = dict.fromkeys([engine.micro_batch, CRITIC_VALUES.micro_batch], micro)
    yield _ignored_problem(
        layout, CRITIC_UPDATE.micro_batch, message, suggest({engine.dynamic: False, **sizes})
    )


def _has_its_role(layout: Layout, key: str) -> bool:
    return not key.startswith("critic.") or layout.has_critic


def _ignored_problem(layout: Layout, key: str, message: str, fix: str) -> Problem:
    """Make a problem with the key that the user wrote, even where that only refers to another."""
    config, job = layout.config, layout.job
    written = config.setter(key, job.declared) or key
    return config.settings.problem(written, message, fix, "error" if job.recipe else "warning")
