"""How a reward function is called, and the one rule for its result, in both trainers and `recipe try`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

ORIGIN = "origin_of_row"
"""The column of a run's rows that says where each stood in the user's files."""

_LARGEST_FLOAT32 = 3.4e38


class RewardError(ValueError):
    """A reward that no update can use."""


def call(
    function: Callable[..., Any], row: Mapping[str, Any], response: str, kwargs: Mapping[str, Any]
) -> Any:
    """Call a reward function as verl does. It gets copies of the row's values, since it may edit them."""
    return function(
        data_source=row["data_source"],
        solution_str=response,
        ground_truth=copy.deepcopy(row["reward_model"]["ground_truth"]),
        extra_info=copy.deepcopy(row.get("extra_info")),
        **kwargs,
    )


def require_finite(result: Any, row: Mapping[str, Any]) -> None:
    """Raise `RewardError` unless the result for `row` has a score that is finite in a trainer's 32 bits."""
    score: Any = result.get("score") if isinstance(result, Mapping) else result
    if not (hasattr(score, "__float__") and abs(float(score)) < _LARGEST_FLOAT32):
        index = (row.get("extra_info") or {}).get("index")
        origin = row.get(ORIGIN) or f"the row with the index {index}"
        raise RewardError(
            f"The reward function returned {result!r} for {origin}, "
            "which is not a finite number or a dict with one under 'score'."
        )
