"""Plays written replies in place of a policy's. It is a reward function, so that `recipe try` can call it."""

import importlib
from collections.abc import Mapping
from typing import Any

from rl_trainer.verl.agents import environment, episode

NEXT = "<next>"
"""Separates the turns of a response."""


async def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any], **tree: Any
) -> dict[str, Any]:
    kind = importlib.import_module("task").Environment
    settings = environment.build(kind.Settings, tree)
    try:
        async with episode.opened(kind, settings, ground_truth, extra_info) as opened:
            observations = [await opened.reset()]
            for action in solution_str.split(NEXT)[: settings.max_turns]:
                observations.append(await opened.step(action))
                if observations[-1] is None:
                    break
            return {**await opened.score(), "observations": [each for each in observations if each]}
    except episode.EpisodeFailure as failure:
        # The original has the task's line, and tells a missing package from a fault.
        cause = failure.__cause__
        raise (failure if cause is None or isinstance(cause, TimeoutError) else cause) from None
