"""A run's figures by step, in bounded memory however long the run is."""

import math
from collections import deque
from collections.abc import Mapping

Figures = Mapping[str, float]
"""The figures of one step by name, with the step's number under `step`."""

RECENT = 20
MAX_POINTS = 2000
_STEPS = range(10**8)
"""A number outside this range comes from a damaged file."""


class Curve:
    """The newest steps in full, and an even sample of all of them."""

    def __init__(self) -> None:
        self.recent: deque[Figures] = deque(maxlen=RECENT)
        self._sample: list[Figures] = []
        self._stride = 1
        self._added = 0
        self._is_logged = bytearray()

    def add(self, figures: Figures) -> None:
        """Append a step. An earlier step comes from a resumed run, and replaces all that followed it."""
        if (step := int(figures["step"])) not in _STEPS:
            return
        for kept in (self.recent, self._sample):
            while kept and kept[-1]["step"] >= step:
                kept.pop()
        del self._is_logged[step:]
        self._is_logged += bytes(step - len(self._is_logged))
        self._is_logged.append(1)
        self.recent.append(figures)
        if self._added % self._stride == 0:
            self._sample.append(figures)
        self._added += 1
        if len(self._sample) > MAX_POINTS:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def __len__(self) -> int:
        return self._is_logged.count(1)

    @property
    def last(self) -> Figures:
        return self.recent[-1] if self.recent else {}

    @property
    def points(self) -> list[Figures]:
        start = self.recent[0]["step"] if self.recent else 0
        return [*(figures for figures in self._sample if figures["step"] < start), *self.recent]


def finite(value: float | None) -> float | None:
    """Return the value, or None in place of the NaN and infinity that JSON lacks."""
    return value if value is not None and math.isfinite(value) else None
