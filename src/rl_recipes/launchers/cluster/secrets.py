"""Secrets whose values the runner itself hands to a cluster."""

import os
from collections.abc import Iterator

from rl_recipes.base.problems import Problem, refuse_errors
from rl_recipes.runs.plan import Plan


def absent(plan: Plan) -> Iterator[Problem]:
    for name in plan.secrets:
        if not os.environ.get(name):
            yield Problem(key=name, message="The run needs this secret, and it is not set.", fix="Export it.")


def values(plan: Plan) -> dict[str, str]:
    refuse_errors(absent(plan))
    return {name: os.environ[name] for name in plan.secrets}
