"""DAPO's penalty for long responses. Its keys lie in `reward.reward_kwargs`, where verl accepts anything."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from rl_recipes.base import schema
from rl_recipes.base.problems import Problem, either
from rl_recipes.base.settings import Settings
from rl_recipes.frameworks.verl import agents, scoring
from rl_recipes.frameworks.verl.config import MANAGER, Config
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.paths import REWARD
from rl_recipes.frameworks.verl.references import UnknownValue
from rl_recipes.frameworks.verl.rules.wording import leaf, suggest

KWARGS = "reward.reward_kwargs"
PENALTY = f"{KWARGS}.overlong_buffer_cfg"
ENABLE, BUFFER, FACTOR, LOG = (f"{PENALTY}.{name}" for name in ("enable", "len", "penalty_factor", "log"))
LIMIT = f"{KWARGS}.max_resp_len"

# All that verl's reward managers read there. verl tests the flags for truth, so the text "false" is on.
_KEY_TYPES: dict[str, dict[str, Any]] = {
    ENABLE: {"type": "boolean"},
    BUFFER: {"type": ["number", "null"]},
    FACTOR: {"type": ["number", "null"], "minimum": 0},
    LOG: {"type": "boolean"},
    LIMIT: {"type": ["number", "null"]},
}


def keys_are_read(layout: Layout, config: Config) -> Iterator[Problem]:
    if not scoring.has_verls_manager(layout):
        return
    strays = [key for key in _written_keys(layout) if key not in _KEY_TYPES]
    names = {key: key.removeprefix(f"{KWARGS}.").partition(".")[0] for key in strays}
    misnamed = [key for key in strays if names[key].startswith("overlong") and names[key] != leaf(PENALTY)]
    for key in misnamed[:1]:
        message = f"verl reads overlong_buffer_cfg and not {names[key]}, so the length penalty would be off."
        yield config.problem(key, message, f"Write {PENALTY} in place of {KWARGS}.{names[key]}.")
    for key in (each for each in strays if each not in misnamed):
        read = [each.removeprefix(f"{KWARGS}.") for each in _KEY_TYPES]
        message = f"Under {KWARGS}, verl's reward managers read only {either(read)}."
        nearest = get_close_matches(key.removeprefix(f"{KWARGS}."), read, n=1)
        elsewhere = f"Arguments for the reward function go under {REWARD}.reward_kwargs."
        fix = f"Write {KWARGS}.{nearest[0]}, or remove it." if nearest else elsewhere
        yield config.problem(key, message, fix)


def penalty_is_not_an_argument(layout: Layout, config: Config) -> Iterator[Problem]:
    section = f"{REWARD}.reward_kwargs"
    keys = [key for key in config.settings if key.startswith(f"{section}.overlong_buffer")]
    if keys and config[f"{MANAGER}.name"] == "dapo" and not _written_keys(layout):
        message = (
            "This goes to the reward function. The dapo reward manager never sees it, and adds no penalty."
        )
        yield config.problem(keys[0], message, f"Move it under {PENALTY}, beside {LIMIT}.")


def penalty_has_its_manager(layout: Layout, config: Config) -> Iterator[Problem]:
    key = f"{MANAGER}.name"
    if not scoring.has_verls_manager(layout) or not config.get(ENABLE):
        return
    if agents.is_multi_turn(layout.job) or scoring.model_scores_alone(layout):
        scorer = "An environment" if agents.is_multi_turn(layout.job) else "The reward model"
        message = f"{scorer} gives the reward here, so the reward manager that adds this penalty never runs."
        yield config.problem(ENABLE, message, suggest({ENABLE: False}))
    elif config[key] != "dapo":
        message = f"Only the dapo reward manager reads overlong_buffer_cfg, so {config[key]} adds no penalty."
        yield config.problem(key, message, suggest({key: "dapo"}))


def penalty_is_complete(layout: Layout, config: Config) -> Iterator[Problem]:
    written = _written_keys(layout)
    if not scoring.has_verls_manager(layout) or any(key not in _KEY_TYPES for key in written):
        return
    if invalid := list(_type_problems(layout)):
        yield from invalid
        return
    if not any(key.startswith(PENALTY) for key in written) or config.get(ENABLE) is False:
        return
    response = layout.response_tokens
    usual = {ENABLE: True, BUFFER: max(1, response // 4), FACTOR: 1.0, LOG: False, LIMIT: response}
    if missing := {key: value for key, value in usual.items() if config.get(key) is None}:
        message = (
            f"The length penalty has no {either(map(leaf, missing))}, and verl stops for lack of a default."
        )
        yield config.problem(next(iter(missing)), message, suggest(missing))
    elif not 0 < config[BUFFER] <= config[LIMIT]:
        message = f"len ({config[BUFFER]}) must be above 0 and at most max_resp_len ({config[LIMIT]})."
        yield config.problem(BUFFER, message, suggest({BUFFER: usual[BUFFER], LIMIT: response}))
    elif (start := config[LIMIT] - config[BUFFER]) >= response:
        message = (
            f"The penalty begins after max_resp_len {config[LIMIT]} - len {config[BUFFER]} = {start} tokens, "
            f"and a response ends at {response}, so it would never apply."
        )
        yield config.problem(LIMIT, message, suggest({LIMIT: response, BUFFER: usual[BUFFER]}))


def _written_keys(layout: Layout) -> list[str]:
    """List the keys that are set under `reward.reward_kwargs`. A null section is the same as none."""
    settings = layout.config.settings
    keys = [key for key in settings if key.startswith(f"{KWARGS}.")]
    return [key for key in keys if key != PENALTY or settings[key] is not None]


def _type_problems(layout: Layout) -> Iterator[Problem]:
    for key in _written_keys(layout):
        with suppress(UnknownValue):
            value = Settings({key: layout.config[key]}, layout.config.settings.origins)
            yield from schema.validate(value, schema.with_key({}, key, _KEY_TYPES[key]))
