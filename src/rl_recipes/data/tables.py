"""Rows out of JSON Lines, JSON, CSV and parquet files, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rl_recipes.data.sources import SUFFIXES
from rl_recipes.documents import decode, short
from rl_recipes.problems import Refused, either, refusal

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    origin: str
    header_origin: str | None = None
    """Where the columns are named, if not in the row itself."""


def canonical(name: str) -> str:
    """A column's name without the case and spacing that spreadsheets add."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    """`known_columns`, in canonical form, tell a CSV file's header from any title above it."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise _wrong(short(path), "This kind of file is not supported.", f"Save it as {either(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        text = re.sub(r"\r\n?", "\n", decode(path.read_bytes(), path))
    except OSError as error:
        raise _wrong(
            short(path), f"It cannot be read: {error.strerror or error}.", "Check the file."
        ) from None
    if suffix in (".csv", ".tsv"):
        yield from _csv(text, short(path), known_columns)
    else:
        yield from _json(text, short(path))


def _wrong(origin: str, message: str, fix: str) -> Refused:
    return refusal("data", message, fix, origin)


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise _wrong(
            short(path), f"This is not a parquet file: {error}", "Download or export it again."
        ) from None
    for number, cells in enumerate(rows, 1):
        yield Row(cells, f"{short(path)} row {number}", short(path))


class _Object(dict[str, Any]):
    """A JSON object that remembers a key it was given twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        names = [name for name, _ in pairs] if len(pairs) > len(self) else []
        self.repeated = next((name for name in names if names.count(name) > 1), None)


def _json(text: str, name: str) -> Iterator[Row]:
    """Objects one after another, an array of them, or one object around such an array."""
    line_at = _line_counter(text)
    try:
        values = list(islice(_values(text, 0), 2))
        if len(values) == 1 and (start := _array_start(text, *values[0])) is not None:
            values = list(_values(text, start + 1, in_array=True))
        else:
            values = list(_values(text, 0))
    except json.JSONDecodeError as error:
        fix = "Write one JSON object on each line, or one array of objects."
        raise _wrong(f"{name}:{error.lineno}", f"This is not JSON: {error.msg}.", fix) from None
    except (RecursionError, ValueError) as error:
        raise _wrong(name, f"This JSON cannot be read: {error}.", "Export the rows again.") from None
    for offset, value in values:
        origin = f"{name}:{line_at(offset)}"
        if not isinstance(value, _Object):
            raise _wrong(origin, "This row is not a JSON object.", 'Write rows as {"column": value, …}.')
        if value.repeated:
            raise _wrong(origin, f"The key {value.repeated!r} stands twice in this row.", "Keep one of them.")
        yield Row(dict(value), origin)


def _values(text: str, offset: int, in_array: bool = False) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    while (offset := _skip(text, offset)) < len(text) and not (in_array and text[offset] == "]"):
        value, end = decoder.raw_decode(text, offset)
        yield offset, value
        offset = _skip(text, end)
        offset += text.startswith(",", offset)


def _skip(text: str, offset: int) -> int:
    gap = _GAP.match(text, offset)
    return gap.end() if gap else offset


def _array_start(text: str, offset: int, value: Any) -> int | None:
    if isinstance(value, list):
        return offset
    wrapper = re.search(r'"(data|rows|examples|items|records|train)"\s*:\s*\[', text)
    if wrapper and isinstance(value, dict) and isinstance(value.get(wrapper[1]), list):
        return wrapper.end() - 1
    return None


def _line_counter(text: str) -> Callable[[int], int]:
    """Line numbers for offsets that only grow, in linear time overall."""
    line, seen = 1, 0

    def line_at(offset: int) -> int:
        nonlocal line, seen
        line, seen = line + text.count("\n", seen, offset), offset
        return line

    return line_at


def _csv(text: str, name: str, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiter, header_line, header = _header(text, known_columns)
    header_origin = f"{name}:{header_line}"
    if twice := [cell for cell in header if cell and header.count(cell) > 1]:
        raise _wrong(header_origin, f"Two columns are called {twice[0]!r}.", "Rename one of them.")
    for line, cells in _records(text, delimiter, name):
        if line <= header_line or [cell.strip() for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            message = f"This row has {len(cells)} cells, and the header has {len(header)}."
            raise _wrong(f"{name}:{line}", message, f"Put text that holds {delimiter!r} in double quotes.")
        cells += [""] * (len(header) - len(cells))
        named = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        yield Row(named, f"{name}:{line}", header_origin)


def _header(text: str, known_columns: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter and the early row that name the most known columns; failing that, the most columns."""
    candidates = [
        (delimiter, line, [cell.strip() for cell in cells])
        for delimiter in _DELIMITERS
        for line, cells in islice(_records(text, delimiter, None), _MAX_TITLE_ROWS)
    ]

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        _, line, cells = candidate
        return len({canonical(cell) for cell in cells} & {*known_columns}), -line, len(cells)

    return max(candidates, key=merit, default=(",", 1, []))


def _records(text: str, delimiter: str, name: str | None) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, with their first line. With a `name`, broken quoting is refused."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=bool(name))
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        fix = 'Close each quote, and write a quote inside quotes as "".'
        raise _wrong(f"{name}:{line}", f"This row is not valid CSV: {error}.", fix) from None
