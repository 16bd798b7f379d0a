"""Phrases that the rules share. A fix begins with overrides that can be pasted as they stand."""

from collections.abc import Mapping
from typing import Any

from rl_recipes.base.overrides import Override


def suggest(changes: Mapping[str, Any]) -> str:
    return "Set " + " and ".join(str(Override(key, value)) for key, value in changes.items()) + "."


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def nearest_below(sizes: list[int], wanted: int) -> int:
    """Pick the largest size that does not exceed the one that the user asked for, or else the smallest."""
    return max((size for size in sizes if size <= wanted), default=min(sizes, default=1))
