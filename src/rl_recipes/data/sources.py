"""Where a recipe's rows come from: the hub, files on disk, or the task's own generator."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_recipes import hashing, hub
from rl_recipes.data.folders import VALIDATION_NAMES, TaskFolders, holds_tasks
from rl_recipes.documents import short
from rl_recipes.problems import either, refusal

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TRAIN = ("train", "training")


@dataclass(frozen=True)
class Splits:
    train: list[Path]
    validation: list[Path]
    """Empty if validation rows are to be held out of the training files."""


@dataclass(frozen=True, kw_only=True)
class Hub:
    id: str
    revision: str
    train: str
    validation: str | None = None
    rows: int | None = None
    longest_prompt_words: int | None = None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision[:8]}"

    def identity(self) -> dict[str, Any]:
        return {"hub": self.id, "revision": self.revision, "files": [self.train, self.validation]}

    def splits(self) -> Splits:
        def fetch(name: str | None) -> list[Path]:
            return [hub.fetch_data(self.id, self.revision, name)] if name else []

        return Splits(fetch(self.train), fetch(self.validation))


@dataclass(frozen=True)
class Files:
    path: Path

    def __str__(self) -> str:
        return short(self.path)

    def identity(self) -> dict[str, Any]:
        return {
            split: [hashing.of_file(path) for path in paths] for split, paths in vars(self.splits()).items()
        }

    def splits(self) -> Splits:
        """A file, or a folder's files whose names say which split they are."""
        if self.path.is_file():
            return Splits([self.path], [])
        if not self.path.is_dir():
            raise refusal("data", f"{self} does not exist.", f"Name a {either(SUFFIXES)} file, or a folder.")
        files = sorted(path for path in self.path.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
        train = _named(files, _TRAIN)
        if not train and len(files) == 1:
            return Splits(files, [])
        if not train:
            found = ", ".join(path.name for path in files) or "no data file"
            fix = f"Call the files train and test, ending in {either(SUFFIXES)}, or name one file."
            raise refusal("data", f"{self} holds {found}, so the training file is unknown.", fix)
        return Splits(train, _named([path for path in files if path not in train], VALIDATION_NAMES))


@dataclass(frozen=True)
class Listed:
    """Files that the framework's own settings name. A recipe may be written before they are there."""

    train: tuple[Path, ...]
    validation: tuple[Path, ...]
    prompt_column: str = "prompt"

    def __str__(self) -> str:
        return ", ".join(map(short, self.train))

    @property
    def absent(self) -> list[Path]:
        return [path for path in (*self.train, *self.validation) if not path.is_file()]

    def identity(self) -> dict[str, Any]:
        return {
            split: [hashing.of_file(path) if path.is_file() else None for path in paths]
            for split, paths in [("train", self.train), ("validation", self.validation)]
        }

    def splits(self) -> Splits:
        if self.absent:
            raise refusal("data", f"{short(self.absent[0])} is not a file.", "Correct the path.")
        return Splits(list(self.train), list(self.validation))

    @cached_property
    def copies(self) -> dict[str, dict[str, Path]]:
        """Split -> path in a run's folder -> file, if the trainer can read them all as they are.

        That keeps what rewritten rows would lose, such as images.
        """
        if not self.validation or not all(map(_is_in_row_format, (*self.train, *self.validation))):
            return {}
        return {
            split: {
                f"inputs/{split}-{index}{'.parquet' if path.suffix == '.parquet' else '.jsonl'}": path
                for index, path in enumerate(paths)
            }
            for split, paths in [("train", self.train), ("validation", self.validation)]
        }


@dataclass(frozen=True, kw_only=True)
class Generated:
    train: int
    validation: int

    def __str__(self) -> str:
        return f"{self.train} generated problems"

    def identity(self) -> dict[str, Any]:
        return {"generate": [self.train, self.validation]}


Source = Hub | Files | Listed | Generated | TaskFolders


def parse(tree: Mapping[str, Any], folder: Path) -> Source:
    if "hub" in tree:
        return Hub(**tree["hub"])
    if "generate" in tree:
        return Generated(**tree["generate"])
    return at(folder / Path(tree["path"]).expanduser())


def at(path: Path) -> Files | TaskFolders:
    path = path.expanduser().resolve()
    return TaskFolders(path) if holds_tasks(path) else Files(path)


def _is_in_row_format(path: Path) -> bool:
    """Whether it has verl's `reward_model` column. A damaged file is reported when its rows are read."""
    if path.suffix not in (".parquet", ".jsonl", ".json") or not path.is_file():
        return path.suffix == ".parquet"
    try:
        if path.suffix == ".parquet":
            from pyarrow.parquet import read_schema

            return "reward_model" in read_schema(path).names
        with path.open("rb") as file:
            return "reward_model" in json.loads(file.readline())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def _named(files: list[Path], words: tuple[str, ...]) -> list[Path]:
    """The files named after the first of `words` that names any: one file, or its numbered shards."""
    for word in words:
        if found := [path for path in files if word in re.split(r"[^a-z]+", path.stem.lower())]:
            if len({re.sub(r"\d+", "", path.name) for path in found}) > 1:
                message = f"The {word} split could be {either(path.name for path in found)}."
                raise refusal("data", message, "Keep one of them in the folder.")
            return found
    return []
