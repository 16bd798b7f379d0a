"""Turns a file's row into an example with the recipe's task, or refuses it with its place."""

import ast
import functools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_recipes.base.problems import Refused, either, refusal
from rl_recipes.inputs.data import tasks
from rl_recipes.inputs.data.spool import Example
from rl_recipes.inputs.data.tables import Row, canonical

UNNAMED_SOURCE = "task"

_TRAINER_COLUMNS = ("data_source", "prompt", "reward_model", "extra_info")
_MEDIA_COLUMN = re.compile(r"(image|img|picture|video|audio)s?(_(path|file|url|base64)s?)?_?\d*")
_MEDIA_FILE = re.compile(
    r"(?i)^(data:|https?://|[\w+/=]{200})|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|avi|webm|wav|mp3|flac|ogg)$"
)
_MEDIA_PLACEHOLDER = re.compile(r"<(image|video|audio)>")
_HALF_A_CHARACTER = re.compile("[\\ud800-\\udfff]")
_TURNS_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*(['"])(role|content|from)\1\s*:""")


class Cells(dict[str, Any]):
    """A row's cells, as a task's `example` function receives them."""

    decimal_comma = False


class Converter:
    def __init__(self, task: ModuleType, *, prompt_column: str = "prompt", copied: bool = False) -> None:
        """With `copied`, the trainer reads the user's own files, so nothing in a row is rearranged."""
        self._task, self._prompt_column, self._copied = task, prompt_column, copied
        self._columns = _columns(task)
        self._source = str(getattr(task, "DATA_SOURCE", UNNAMED_SOURCE))
        self._is_a_game = hasattr(task, "Environment")
        self.known_columns = {prompt_column, *(name for names in self._columns.values() for name in names)}

    def __call__(self, row: Row) -> Example:
        cells = dict(row.cells)
        if self._prompt_column in cells:
            cells["prompt"] = cells.pop(self._prompt_column)
        is_ready = isinstance(cells.get("reward_model"), Mapping) and isinstance(cells.get("prompt"), list)
        example = self._from_trainer_row(cells, row) if is_ready else self._from_task(cells, row)
        media = _media_column(cells if self._copied else example.extra, example.prompt)
        if media and not self._copied:
            message = f"Its {media} would not reach the model, which would have to answer blind."
            fix = "Give parquet files that the trainer reads as they are (see docs/data.md), or remove that."
            raise refusal("data", message, fix, row.header_origin)
        return example._replace(is_posed_by_prompt=False) if media or self._is_a_game else example

    def _from_trainer_row(self, cells: dict[str, Any], row: Row) -> Example:
        """Convert a row that already has the trainers' columns, as verl's preprocessing scripts write."""
        reward, info = cells["reward_model"], cells.get("extra_info") or {}
        if "ground_truth" not in reward:
            raise refusal("data", "Its reward_model has no ground_truth.", "Add one.", row.origin)
        if _is_empty(reward["ground_truth"]) and reward.get("style") != "model":
            fix = (
                'Fill it in, or remove the row. If the reward needs none, set reward_model.style to "model".'
            )
            raise refusal("data", "Its ground_truth is empty.", fix, row.origin)
        if self._copied and "data_source" not in cells:
            message = "There is no data_source column, which verl passes to every reward."
            raise refusal("data", message, "Add one, or pass the files' folder as --data.", row.header_origin)
        others = {} if self._copied else {name: cells[name] for name in cells if name not in _TRAINER_COLUMNS}
        return Example(
            cells.get("data_source") or self._source,
            _messages(cells["prompt"], row),
            reward["ground_truth"],
            others | (dict(info) if isinstance(info, Mapping) else {"extra_info": info}),
            row.origin,
            cells.get("agent_name"),
        )

    def _from_task(self, cells: dict[str, Any], row: Row) -> Example:
        try:
            spellings = _column_names(tuple(cells), tuple(self._columns.values()))
        except Refused as refused:
            (problem,) = refused.problems
            raise refusal("data", problem.message, problem.fix, row.header_origin) from None
        wanted = {name: cells.pop(spelling) for name, spelling in zip(self._columns, spellings, strict=True)}
        for name, value in wanted.items():
            if _is_empty(value):
                raise _empty_refusal(name, row)
        if hasattr(self._task, "example"):
            prompt, truth = self._call_task(Cells(cells | wanted), row)
        else:
            prompt, truth = wanted.values()
            prompt = _parsed_turns(prompt)
        if _is_empty(prompt) or truth is None or truth != truth:
            raise _empty_refusal("prompt" if _is_empty(prompt) else "ground truth", row)
        if _holds_bytes(truth):
            raise refusal("data", "Its ground truth is binary data.", "Store it as text.", row.origin)
        # A bare number is text, as in a CSV file, so that a reward works alike on every format.
        truth = truth if isinstance(truth, str | list | tuple | dict) else str(truth)
        return Example(self._source, _messages(prompt, row), truth, cells, row.origin)

    def _call_task(self, cells: Cells, row: Row) -> tuple[Any, Any]:
        cells.decimal_comma = row.decimal_comma
        try:
            prompt, truth = self._task.example(cells)
        except ValueError as error:
            message = f"In this row, {error}."
            raise refusal("data", message, "Correct it, or remove the row.", row.origin) from None
        except Exception as error:
            fix = f"It failed on {row.origin}."
            raise tasks.failure(error, Path(str(self._task.__file__)), fix) from None
        return prompt, truth


def _columns(task: ModuleType) -> dict[str, tuple[str, ...]]:
    """Map each column that the task reads to the names that it may have, best first."""
    columns = getattr(task, "COLUMNS", {"prompt": ["question"], "answer": ["ground_truth"]})
    if not isinstance(columns, dict) or not all(
        isinstance(names, list | tuple) for names in columns.values()
    ):
        fix = 'Give each column its other names, as in {"question": ["problem"], "answer": []}.'
        raise refusal("task", "COLUMNS is not a dict of lists.", fix, "task.py")
    if not hasattr(task, "example") and list(columns) not in (["prompt", "answer"], ["question", "answer"]):
        fix = "Define example(row), which returns the prompt and the ground truth."
        raise refusal("task", "Nothing says which of COLUMNS is the prompt.", fix, "task.py")
    return {name: tuple(map(canonical, (name, *aliases))) for name, aliases in columns.items()}


@functools.lru_cache(maxsize=256)
def _column_names(present: tuple[str, ...], columns: tuple[tuple[str, ...], ...]) -> list[str]:
    """Return the name that a row has for each of the task's columns."""
    spellings = []
    for aliases in columns:
        matches = ([name for name in present if canonical(name) == alias] for alias in aliases)
        if not (found := next(filter(None, matches), None)):
            message = f"There is no {aliases[0]} column, only {', '.join(map(repr, present)) or 'nothing'}."
            raise refusal("data", message, f"Call that column {either(aliases)}.")
        if len(found) > 1:
            message = f"The {aliases[0]} column could be {either(map(repr, found))}."
            raise refusal("data", message, "Keep one.")
        spellings.append(found[0])
    return spellings


def _is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _empty_refusal(name: str, row: Row) -> Refused:
    return refusal("data", f"Its {name} is empty.", "Fill it in, or remove the row.", row.origin)


def _parsed_turns(prompt: Any) -> Any:
    """Parse a conversation that a cell holds as JSON or as Python prints it. Leave anything else."""
    if isinstance(prompt, str) and _TURNS_AS_TEXT.match(prompt):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError):
                return parse(prompt)
    return prompt


def _messages(prompt: Any, row: Row) -> list[dict[str, Any]]:
    fix = 'Write text, or in JSON or parquet a list of {"role": …, "content": …}.'
    if isinstance(prompt, dict):
        prompt = [prompt]
    elif not isinstance(prompt, list | tuple):
        if _TURNS_AS_TEXT.match(str(prompt)):
            message = "Its prompt is a conversation that has become text, braces and all."
            raise refusal("data", message, f"{fix} The task must pass such a list on as it is.", row.origin)
        prompt = [{"role": "user", "content": prompt if isinstance(prompt, bytes) else str(prompt)}]
    if not prompt or not all(map(_is_a_turn, prompt)):
        raise refusal("data", "Its prompt is not a conversation.", fix, row.origin)
    if any(_HALF_A_CHARACTER.search(turn["content"]) for turn in prompt if isinstance(turn["content"], str)):
        message = "Its prompt holds half of a surrogate pair, which no tokenizer takes."
        raise refusal("data", message, "Remove that escape, such as \\ud83d, or complete it.", row.origin)
    return list(prompt)


def _is_a_turn(turn: Any) -> bool:
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str) or "content" not in turn:
        return False
    return isinstance(turn["content"], str | list) or bool(turn.get("tool_calls"))


def _media_column(cells: Mapping[str, Any], prompt: list[dict[str, Any]]) -> str | None:
    """Name the first column with pictures, sound or video. Rewritten rows can hold only text."""
    for name, value in cells.items():
        if _holds_bytes(value) or (
            value and _MEDIA_COLUMN.fullmatch(canonical(name)) and _is_media(value, prompt)
        ):
            return f"column {name!r}"
    parts = (part for turn in prompt if isinstance(turn["content"], list) for part in turn["content"])
    if any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts):
        return "prompt's picture, sound or video"
    return None


def _is_media(value: Any, prompt: list[dict[str, Any]]) -> bool:
    """Say whether a cell holds or names media. An `image` may also be the name of a container."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    return bool(_MEDIA_FILE.search(value.strip(" []'\"")) or _MEDIA_PLACEHOLDER.search(str(prompt)))


def _holds_bytes(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes)
