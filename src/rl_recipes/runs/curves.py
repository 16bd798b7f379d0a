"""A run's figures by step, in bounded memory however long the run is."""

import math
from collections import deque
from collections.abc import Mapping

Figures = Mapping[str, float]
"""One step's, with the step's number under `step`."""

RECENT = 20
MAX_POINTS = 2000


class Curve:
    """The newest steps in full, and an even sample of all of them."""

    def __init__(self) -> None:
        self.recent: deque[Figures] = deque(maxlen=RECENT)
        self._sample: list[Figures] = []
        self._stride = 1
        self._added = 0
        self._seen = bytearray()

    def add(self, figures: Figures) -> None:
        """A step that is not past the last one comes from a resumed run, and replaces what followed it."""
        step = int(figures["step"])
        for kept in (self.recent, self._sample):
            while kept and kept[-1]["step"] >= step:
                kept.pop()
        del self._seen[step:]
        self._seen += bytes(step - len(self._seen))
        self._seen.append(1)
        self.recent.append(figures)
        if self._added % self._stride == 0:
            self._sample.append(figures)
        self._added += 1
        if len(self._sample) > MAX_POINTS:
            self._sample, self._stride = self._sample[::2], 2 * self._stride

    def __len__(self) -> int:
        return self._seen.count(1)

    @property
    def last(self) -> Figures:
        return self.recent[-1] if self.recent else {}

    @property
    def points(self) -> list[Figures]:
        start = self.recent[0]["step"] if self.recent else 0
        return [*(figures for figures in self._sample if figures["step"] < start), *self.recent]


def finite(value: float | None) -> float | None:
    """For JSON, which has no NaN."""
    return value if value is not None and math.isfinite(value) else None
