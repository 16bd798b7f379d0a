"""Streams the lines of a console log that can matter, in constant memory, whatever the file holds.

Most of a large log is chatter. Searching whole blocks for a few marks passes over it at the speed of the
disk, where a Python loop over every line would take minutes.
"""

import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

BLOCK_BYTES = 64 * 1024

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
# What stands before a process's own text. `who` tells processes apart, and is empty for the driver.
_PREFIX = re.compile(
    r"""
    (?: \[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-][\d:]{4,5})?\]?\ )?  # kubectl, ts
    (?: \ {0,4}\d{1,5}:\ )?                                                     # srun --label
    (?P<who>(?: \([\w.:<> -]{0,100}(?:pid=\d+|raylet)[^()]{0,100}\)\ ?          # Ray, vLLM
              | \[rank\d+\]:\ ? ){0,4})                                         # torch
    (?: ERROR\ [\d-]{5}\ [\d:]{8}\ \[[^\]]{1,80}\]\ )?                          # vLLM's logger
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    number: int
    speaker: str
    text: str
    complete: bool = True
    """False for text that the end of the file cut off."""


def lines(
    log: Path, offset: int = 0, *, marked: Sequence[bytes] = (), around: Sequence[bytes] = ()
) -> Iterator[Line]:
    """From byte `offset` on: lines that hold one of `marked`, and every line near one of `around`."""
    was_near = False
    for number, block in _blocks(log, offset):
        is_near = any(mark in block for mark in around)
        spans = _every_line(block) if is_near or was_near else _marked_lines(block, marked)
        counted = 0
        for start, end in spans:
            number, counted = number + block.count(b"\n", counted, start), start
            yield _line(number, block[start:end], complete=end < len(block))
        was_near = is_near


def _blocks(log: Path, offset: int) -> Iterator[tuple[int, bytes]]:
    """Whole lines, with the number of the first. A line that is longer than a block comes in pieces."""
    number, position, rest = 1, 0, b""
    with log.open("rb") as raw, suppress(EOFError):  # Of a gzip file that was cut off.
        file = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        while position < offset and (skipped := file.read(min(BLOCK_BYTES, offset - position))):
            number, position = number + skipped.count(b"\n"), position + len(skipped)
        while fresh := file.read(BLOCK_BYTES):
            cut = max(fresh.rfind(b"\n"), fresh.rfind(b"\r")) + 1
            if not cut and len(rest) < BLOCK_BYTES:
                rest += fresh
                continue
            block, rest = rest + fresh[:cut], fresh[cut:]
            yield number, block
            number += block.count(b"\n")
    yield number, rest


def _every_line(block: bytes) -> Iterator[tuple[int, int]]:
    """Progress bars end their lines with a carriage return, which an editor does not count as a line."""
    return (found.span() for found in re.finditer(rb"[^\r\n]+", block))


def _marked_lines(block: bytes, marks: Sequence[bytes]) -> list[tuple[int, int]]:
    text = block.replace(b"\r", b"\n") + b"\n"
    spans = set()
    for mark in marks:
        end = 0
        while (at := text.find(mark, end)) >= 0:
            end = text.index(b"\n", at)
            spans.add((text.rfind(b"\n", 0, at) + 1, end))
    return sorted(spans)


def _line(number: int, raw: bytes, complete: bool) -> Line:
    text = raw.decode(errors="replace").rstrip()
    text = _COLOUR.sub("", text) if "\x1b" in text else text
    prefix = _PREFIX.match(text)
    assert prefix, "every part of the pattern is optional"
    return Line(number, prefix["who"].strip(), text[prefix.end() :], complete)
