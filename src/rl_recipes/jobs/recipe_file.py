"""The definition of recipe.yaml."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Expectation:
    source: str
    steps: int | None = None
    metric: str | None = None
    at_least: float | None = None
