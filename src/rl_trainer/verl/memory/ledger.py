"""A record of every allocation on the device, from which a phase's peak and its parts are read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

GRANULE = 512
"""CUDA's caching allocator rounds every request up to this many bytes."""


@dataclass(eq=False)
class Block:
    """One storage. Its `part` may be corrected later: a gradient is known as one only once it is assigned."""

    part: str
    on_device: bool
    size: int = 0


class Ledger:
    def __init__(self) -> None:
        self.phases: dict[str, dict[str, int]] = {}
        self.part: str | None = None
        """What new blocks count as, where the caller knows."""
        self._changes: list[tuple[Block, int]] = []
        self._total = self._peak = self._peak_at = 0

    def resize(self, block: Block, size: int) -> None:
        change, block.size = _rounded(size) - _rounded(block.size), size
        if change and block.on_device:
            self._changes.append((block, change))
            self._total += change
            if self._total > self._peak:
                self._peak, self._peak_at = self._total, len(self._changes)

    @contextmanager
    def counting_as(self, part: str) -> Iterator[None]:
        before, self.part = self.part, part
        try:
            yield
        finally:
            self.part = before

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Record what the device holds at its fullest moment. A repeated name keeps the higher peak."""
        self._peak, self._peak_at = self._total, len(self._changes)
        yield
        if self._peak >= sum(self.phases.get(name, {}).values()):
            parts: Counter[str] = Counter()
            for block, change in self._changes[: self._peak_at]:
                parts[block.part] += change
            self.phases[name] = dict(sorted((+parts).items()))


def _rounded(size: int) -> int:
    return -(-size // GRANULE) * GRANULE
