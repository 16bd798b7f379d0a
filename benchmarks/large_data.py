"""The time and memory of `recipe check` on a million short rows, beside a tenth of them in the same run.

Usage: hatch run python benchmarks/large_data.py [SUFFIX ...]
It exits with 1 if memory passes 1 GiB, if time grows faster than the rows, or if the cache saves nothing.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet

from rl_recipes.inputs import hub
from rl_recipes.jobs import recipe

ROWS = 1_000_000
SUFFIXES = (".jsonl", ".csv", ".parquet", ".json")
SELECTION = ["verl-gsm8k-grpo", "--target", "cpu"]
MOST_GIB, MOST_GROWTH, MOST_AGAIN = 1.0, 13.0, 0.6


def problems(count: int) -> Iterator[dict[str, str]]:
    for number in range(count):
        question = f"Ana has {number} apples and gets {number % 97} more. How many does she have now?"
        yield {"question": question, "answer": str(number + number % 97)}


def write(path: Path, count: int) -> None:
    """Row by row, because a child's peak memory starts from this process's."""
    rows = problems(count)
    if path.suffix == ".parquet":
        schema = pyarrow.schema(dict.fromkeys(["question", "answer"], pyarrow.string()))
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, 10_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["question", "answer"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows))
            file.write("]")


def check(path: Path) -> tuple[float, float]:
    """CPU seconds, and peak GiB."""
    command = [sys.executable, "-m", "rl_recipes", "check", *SELECTION, "--data", str(path), "--json"]
    variables = os.environ | {"RECIPE_CACHE": str(path.parent)}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as child:
        assert child.stdout
        answer = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    assert answer == {"ok": True, "problems": []}, answer
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main() -> int:
    model = recipe.load(SELECTION[0]).targets["cpu"].model
    hub.fetch_model(model.id, model.revision, weights=False)
    print("format    100,000 rows  1,000,000 rows  growth  unchanged  share  peak memory")
    missed = False
    for suffix in sys.argv[1:] or SUFFIXES:
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, f"small{suffix}"), Path(folder, f"large{suffix}")
            write(small, ROWS // 10)
            write(large, ROWS)
            (tenth, _), (whole, gib), (again, _) = check(small), check(large), check(large)
        growth, share = whole / tenth, again / whole
        print(
            f"{suffix:9}{tenth:11.0f} s{whole:14.0f} s{growth:7.1f}x{again:9.0f} s{share:7.2f}{gib:9.2f} GiB"
        )
        missed |= gib > MOST_GIB or growth > MOST_GROWTH or share > MOST_AGAIN
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
