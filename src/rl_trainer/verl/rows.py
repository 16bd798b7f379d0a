"""A run's data files as verl's data set, with every value as the file has it."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow

from rl_trainer import paths
from rl_trainer.rewards import ORIGIN

_BATCH_ROWS = 1000


def load_dataset(kind: str, data_files: str) -> dict[str, Any]:
    """Load a file of rows, in the place of `datasets.load_dataset` as verl calls it."""
    path = Path(data_files)
    cache = paths.plain(Path()) / "inputs/cache"
    if kind == "parquet":
        file = paths.plain(path.parent) / path.name
        return datasets.load_dataset(kind, data_files=str(file), cache_dir=str(cache))
    columns = dict.fromkeys(name for row in _rows(path) for name in row)
    # Each cell stays JSON text until it is read, so that Arrow has no type to guess.
    schema = datasets.Features({name: datasets.Json() for name in columns}).arrow_schema
    table, rows = cache / f"{path.name}.arrow", _rows(path)
    table.parent.mkdir(parents=True, exist_ok=True)
    table.unlink(missing_ok=True)  # A data set that has it mapped keeps the old one.
    with table.open("wb") as stream, pyarrow.ipc.new_stream(stream, schema) as writer:
        while batch := list(islice(rows, _BATCH_ROWS)):
            cells = {name: [json.dumps(row.get(name)) for row in batch] for name in columns}
            writer.write_table(pyarrow.table(cells).cast(schema))
    return {"train": datasets.Dataset.from_file(str(table))}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield {ORIGIN: f"{path}:{number}"} | json.loads(line)
