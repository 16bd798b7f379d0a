"""A job's training and validation examples, in the row format that both frameworks read."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_recipes.data import tables, tasks
from rl_recipes.data.folders import TaskFolders
from rl_recipes.data.sources import Generated, Listed, Source, Splits
from rl_recipes.data.tables import Row, canonical
from rl_recipes.documents import short
from rl_recipes.problems import Problem, Refused, either, refusal

HOLD_OUT_EVERY = 10
MAX_HELD_OUT = 500
UNNAMED_SOURCE = "task"
_MAX_REPORTED = 10


@dataclass(frozen=True)
class Example:
    data_source: str
    prompt: list[dict[str, Any]]
    ground_truth: Any
    extra: Mapping[str, Any]
    origin: str


@dataclass(frozen=True)
class Examples:
    train: list[Example]
    validation: list[Example]
    held_out: bool = False
    """Whether the validation rows were taken out of the training file."""


def load(source: Source, task_files: Mapping[str, Path]) -> Examples:
    with redirect_stdout(sys.stderr):  # What a task prints must stay out of --json.
        return _load(source, tasks.load(task_files))


def _load(source: Source, task: ModuleType) -> Examples:
    if isinstance(source, Generated):
        examples = _convert(_generated(task, source.validation + source.train), task)
        return Examples(examples[source.validation :], examples[: source.validation])
    splits = Splits(**source.by_split) if isinstance(source, TaskFolders) else source.splits()
    known = {name for names in _columns(task).values() for name in names}
    prompt = source.prompt_column if isinstance(source, Listed) else "prompt"

    def read(path: Path) -> Iterable[Row]:
        if isinstance(source, TaskFolders):
            return [Row(source.cells(path), short(path))]
        return tables.read(path, known)

    train, validation = (
        _convert((_renamed(row, prompt) for path in paths for row in read(path)), task)
        for paths in (splits.train, splits.validation)
    )
    if len(train) < (1 if validation else 2) or (splits.validation and not validation):
        message = f"{source} has {len(train)} training and {len(validation)} validation rows."
        raise refusal("data", message, "Add rows, or name the files that hold them.")
    if validation:
        return Examples(train, validation)
    held = range(len(train) - 1, 0, -max(HOLD_OUT_EVERY, math.ceil(len(train) / MAX_HELD_OUT)))
    kept = [example for index, example in enumerate(train) if index not in held]
    return Examples(kept, [train[index] for index in reversed(held)], held_out=True)


def _renamed(row: Row, prompt_column: str) -> Row:
    if prompt_column == "prompt" or prompt_column not in row.cells:
        return row
    cells = dict(row.cells)
    cells["prompt"] = cells.pop(prompt_column)
    return replace(row, cells=cells)


def as_rows(examples: list[Example]) -> Iterator[dict[str, Any]]:
    extras = _uniform([example.extra for example in examples])
    for index, (example, extra) in enumerate(zip(examples, extras, strict=True)):
        yield {
            "data_source": example.data_source,
            "prompt": example.prompt,
            "reward_model": {"ground_truth": example.ground_truth},
            "extra_info": {"index": index, **extra},
        }


def write(examples: list[Example], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in as_rows(examples))


def _uniform(extras: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Trainers read rows into Arrow, where a column has one type. A column of several becomes text."""
    types: dict[str, set[type]] = {}
    for extra in extras:
        for name, value in extra.items():
            types.setdefault(name, set()).add(float if type(value) is int else type(value))
    mixed = {name for name, found in types.items() if len(found - {type(None)}) > 1}

    def cell(name: str, value: Any) -> Any:
        return (
            json.dumps(value, default=str) if name in mixed and not isinstance(value, str | None) else value
        )

    return [{name: cell(name, extra.get(name)) for name in types} for extra in extras]


def _generated(task: ModuleType, count: int) -> Iterator[Row]:
    if not hasattr(task, "generate"):
        raise refusal("data", "The task has no `generate` function.", "Define one, or name data files.")
    try:
        rows = list(islice(task.generate(), count))
    except Exception as error:
        raise tasks.failure(error, Path(str(task.__file__)), "Mend the task's `generate`.") from None
    if len(rows) < count:
        raise refusal("data", f"The task generates {len(rows)} rows, not {count}.", "Ask for fewer.")
    return (Row(cells, f"generated row {number}") for number, cells in enumerate(rows, 1))


def _columns(task: ModuleType) -> dict[str, list[str]]:
    """Each column that the task reads -> the names that it may have, best first."""
    columns = getattr(task, "COLUMNS", {"prompt": ["question"], "answer": ["ground_truth"]})
    if not isinstance(columns, dict) or not all(
        isinstance(names, list | tuple) for names in columns.values()
    ):
        fix = 'Give each column its other names, as in {"question": ["problem"], "answer": []}.'
        raise refusal("task", "COLUMNS is not a dict of lists.", fix, "task.py")
    if not hasattr(task, "example") and list(columns) not in (["prompt", "answer"], ["question", "answer"]):
        fix = "Define example(row), which returns the prompt and the ground truth."
        raise refusal("task", "Nothing says which of COLUMNS is the prompt.", fix, "task.py")
    return {name: [canonical(alias) for alias in (name, *aliases)] for name, aliases in columns.items()}


def _convert(rows: Iterable[Row], task: ModuleType) -> list[Example]:
    columns = _columns(task)
    examples: list[Example] = []
    problems: dict[Problem, None] = {}
    for row in rows:
        try:
            examples.append(_ready_made(row, task) or _example(row, task, columns))
        except Refused as refused:
            problems.update(dict.fromkeys(refused.problems))
            if len(problems) >= _MAX_REPORTED:
                break
    if problems:
        raise Refused(*problems)
    return examples


def _ready_made(row: Row, task: ModuleType) -> Example | None:
    """A row that verl's own preprocessing scripts wrote."""
    cells = row.cells
    if not isinstance(cells.get("reward_model"), Mapping) or not isinstance(cells.get("prompt"), list):
        return None
    if "ground_truth" not in cells["reward_model"]:
        raise refusal("data", "Its reward_model has no ground_truth.", "Add one.", row.origin)
    used = ("data_source", "prompt", "reward_model", "extra_info")
    extra = {name: value for name, value in cells.items() if name not in used}
    info = cells.get("extra_info") or {}
    extra |= info if isinstance(info, Mapping) else {"extra_info": info}
    source = cells.get("data_source") or _data_source(task)
    return Example(
        source, _messages(cells["prompt"], row), cells["reward_model"]["ground_truth"], extra, row.origin
    )


def _example(row: Row, task: ModuleType, columns: Mapping[str, list[str]]) -> Example:
    cells = dict(row.cells)
    wanted = {name: cells.pop(_spelling(row, aliases)) for name, aliases in columns.items()}
    for name, value in wanted.items():
        if value is None or value != value or not str(value).strip():
            raise refusal("data", f"Its {name} is empty.", "Fill it in, or remove the row.", row.origin)
    try:
        prompt, truth = task.example(cells | wanted) if hasattr(task, "example") else wanted.values()
    except ValueError as error:
        raise refusal(
            "data", f"In this row, {error}.", "Correct it, or remove the row.", row.origin
        ) from None
    except Exception as error:
        raise tasks.failure(error, Path(str(task.__file__)), f"It failed on {row.origin}.") from None
    truth = truth if isinstance(truth, str | list | dict) else str(truth)
    return Example(_data_source(task), _messages(prompt, row), truth, cells, row.origin)


def _spelling(row: Row, aliases: list[str]) -> str:
    """What this row calls the column."""
    origin = row.header_origin or row.origin
    for alias in aliases:
        found = [name for name in row.cells if canonical(name) == alias]
        if len(found) > 1:
            raise refusal(
                "data", f"The {alias} column could be {either(map(repr, found))}.", "Keep one.", origin
            )
        if found:
            return found[0]
    message = f"There is no {aliases[0]} column, only {', '.join(map(repr, row.cells)) or 'nothing'}."
    raise refusal("data", message, f"Call that column {either(aliases)}.", origin)


def _messages(prompt: Any, row: Row) -> list[dict[str, Any]]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": str(prompt)}]
    if not prompt or not all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in prompt
    ):
        fix = 'Write text, or a list of {"role": …, "content": …}.'
        raise refusal("data", "Its prompt is not a conversation.", fix, row.origin)
    return prompt


def _data_source(task: ModuleType) -> str:
    return str(getattr(task, "DATA_SOURCE", UNNAMED_SOURCE))
