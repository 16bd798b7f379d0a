"""Phrases that the rules share. A fix begins with overrides that can be pasted as they stand."""

from collections.abc import Mapping
from typing import Any

from rl_recipes.base.overrides import Override


def setting(changes: Mapping[str, Any]) -> str:
    return "Set " + " and ".join(str(Override(key, value)) for key, value in changes.items()) + "."


def leaf(key: str) -> str:
    return key.rpartition(".")[2]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def divisors(number: int, at_most: int = 4096) -> list[int]:
    return [size for size in range(1, min(number, at_most) + 1) if number % size == 0]


def nearest_below(sizes: list[int], wanted: int) -> int:
    """The largest of the sizes that work which does not exceed the one that the user asked for."""
    return max((size for size in sizes if size <= wanted), default=min(sizes, default=1))
