"""The one rule for a reward's result, in both trainers and in `recipe try`."""

from collections.abc import Mapping
from typing import Any

ORIGIN = "origin_of_row"
"""The column of a run's rows that says where each stood in the user's files."""

_LARGEST_FLOAT32 = 3.4e38


class RewardError(ValueError):
    """A reward that no update can use."""


def is_finite(score: Any) -> bool:
    """Return whether the score is a number that is finite in 32 bits, which is how the trainers hold it."""
    return hasattr(score, "__float__") and abs(float(score)) < _LARGEST_FLOAT32


def require_finite(result: Any, row: Mapping[str, Any]) -> None:
    """Raise `RewardError` unless `result`, which the reward returned for `row`, holds a finite score."""
    if not is_finite(result.get("score") if isinstance(result, Mapping) else result):
        index = (row.get("extra_info") or {}).get("index")
        origin = row.get(ORIGIN) or f"the row with the index {index}"
        raise RewardError(
            f"The reward function returned {result!r} for {origin}, "
            "which is not a finite number or a dict with one under 'score'."
        )
