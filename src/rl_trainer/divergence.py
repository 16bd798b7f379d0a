"""Tells from a run's metrics that its loss or its gradients are no longer finite."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from rl_trainer import metrics

PATIENCE_STEPS = 3
"""verl skips an update whose gradient is not finite, so a run can get over a step or two."""


class DivergedError(RuntimeError):
    """Training on, or saving, would give a ruined model."""


def first_step(folder: Path = Path()) -> int | None:
    """Return the first of the steps at the end of the metrics that are not finite, if there are any."""
    last = metrics.last(folder / metrics.METRICS)
    if not last or not (names := _non_finite_names(last)):
        return None
    *_, first = takewhile(_non_finite_names, reversed(list(metrics.read(folder / metrics.METRICS))))
    is_brief = first["step"] > max(1, last["step"] - PATIENCE_STEPS + 1)
    # A finite loss shows that the weights work, and the update that overflowed has not changed them.
    ended_well = last["step"] == last.get("total_steps") and all(name.endswith("grad_norm") for name in names)
    return None if is_brief and ended_well else int(first["step"])


def require_finite(folder: Path = Path(), patience: int = PATIENCE_STEPS) -> None:
    """Raise `DivergedError` if the last `patience` steps were not finite, or the run's final step."""
    if (first := first_step(folder)) and (last := metrics.last(folder / metrics.METRICS)):
        step, names = last["step"], _non_finite_names(last)
        if step - first + 1 >= patience or step == last["total_steps"]:
            raise DivergedError(f"From step {first} on, this is not finite: {', '.join(names[:2])}.")


def refuse_to_save(step: int) -> DivergedError:
    return DivergedError(f"The weights after step {step} are not finite, so they are not saved.")


def _non_finite_names(line: Mapping[str, Any]) -> list[str]:
    """Return the names of a step's losses, norms and reward that are not finite, a critic's included."""
    return [
        name
        for name, value in {**line, **line.get("native", {})}.items()
        if value in ("nan", "inf", "-inf") and (name == "reward" or name.endswith(("loss", "grad_norm")))
    ]
