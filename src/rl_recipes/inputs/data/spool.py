"""Examples kept in a temporary file, so that memory holds only a few numbers for each."""

import hashlib
import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

from rl_trainer import machine

_SEED = b"rl-recipes hold-out"
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


class Example(NamedTuple):
    data_source: str
    prompt: list[dict[str, Any]]
    ground_truth: Any
    extra: dict[str, Any]
    origin: str
    agent_name: str | None = None
    """In a row of verl's, the agent loop that plays it."""
    is_posed_by_prompt: bool = True
    """False where rows with one prompt are different problems, as in a game or with pictures."""


class Spool:
    def __init__(self) -> None:
        # The cache is on a disk, where /tmp may be in memory.
        folder = machine.cache() if os.access(machine.cache(), os.W_OK) else None
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lasts as long as the spool)
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self.hashes = array("Q")
        """A seeded hash of each example's problem."""
        self.extra_columns: dict[str, None] = {}

    def add(self, example: Example) -> int:
        """Store an example, and return its number."""
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(tuple(example))))
        problem = (
            example.prompt if example.is_posed_by_prompt else [example.prompt, repr(example.ground_truth)]
        )
        digest = hashlib.blake2b(_as_json(problem).encode(), digest_size=8, key=_SEED).digest()
        self.hashes.append(int.from_bytes(digest))
        self.extra_columns |= dict.fromkeys(example.extra)
        return len(self.hashes) - 1

    def get(self, number: int) -> Example:
        start, end = self._offsets[number : number + 2]
        self._file.flush()
        return Example(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))

    def select(self, numbers: Iterable[int]) -> "Spooled":
        return Spooled(self, array("I", numbers))


@dataclass(frozen=True)
class Spooled(Sequence[Example]):
    """A sequence of some of a spool's examples, each read from the file on demand."""

    spool: Spool
    numbers: "array[int]"

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Example]:
        return map(self.spool.get, self.numbers)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Spooled": ...
    def __getitem__(self, index: int | slice) -> "Example | Spooled":
        if isinstance(index, slice):
            return Spooled(self.spool, self.numbers[index])
        return self.spool.get(self.numbers[index])

    def __add__(self, other: "Spooled") -> "Spooled":
        return Spooled(self.spool, self.numbers + other.numbers)

    def hashes(self) -> "array[int]":
        return array("Q", map(self.spool.hashes.__getitem__, self.numbers))
