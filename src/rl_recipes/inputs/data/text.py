"""Data files as bytes and as lines of text, whether or not they are compressed."""

import gzip
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from rl_recipes.base.documents import short
from rl_recipes.base.problems import refusal

MAX_TEXT_CHARACTERS = 2**28
"""Of anything that is parsed in one piece: a line, or a JSON document."""

_SAMPLE_BYTES = 2**25
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]|\xe2\x80")
"""Windows-1252 decodes nearly any bytes, so it would also take another script, or UTF-8 with a flaw in it."""


def open_bytes(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"))


def encoding_of(path: Path) -> str:
    """Return the encoding that a byte-order mark names, or UTF-8, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    with open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    whole_lines = sample.rpartition(b"\n")[0] if len(sample) == _SAMPLE_BYTES else sample
    found = UnicodeDammit(whole_lines or b"\n", user_encodings=["utf-8", "windows-1252"]).original_encoding
    # Anything else is read as UTF-8, which refuses it at its first wrong byte.
    is_western = found == "windows-1252" and not _NOT_WESTERN.search(whole_lines)
    return str(found) if is_western or str(found).startswith("utf") else "utf-8"


def lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield a text file's lines, each ending in a plain newline whatever the file uses."""
    number = 0
    with io.TextIOWrapper(open_bytes(path), encoding) as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_TEXT_CHARACTERS), ""), 1):
                if len(line) == MAX_TEXT_CHARACTERS:
                    message = f"This line is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters."
                    raise refusal("data", message, "Save one row on each line.", f"{short(path)}:{number}")
                yield line.removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start) + 1
            message = f"Byte 0x{error.object[error.start]:02x} is not {encoding.upper()}."
            raise refusal("data", message, "Save the file as UTF-8.", f"{short(path)}:{number}") from None
