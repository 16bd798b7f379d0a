"""Where a recipe's rows come from: the hub, files on disk, or the task's own generator."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_recipes import hashing, hub
from rl_recipes.documents import short
from rl_recipes.problems import either, refusal

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TRAIN = ("train", "training")
_VALIDATION = ("validation", "val", "valid", "dev", "eval", "test")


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
    validation: str
    rows: int | None = None
    longest_prompt_words: int | None = None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision[:8]}"

    def identity(self) -> dict[str, Any]:
        return {"hub": self.id, "revision": self.revision, "files": [self.train, self.validation]}

    def splits(self) -> Splits:
        return Splits(
            *([hub.fetch_data(self.id, self.revision, name)] for name in (self.train, self.validation))
        )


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
        return Splits(train, _named([path for path in files if path not in train], _VALIDATION))


@dataclass(frozen=True, kw_only=True)
class Generated:
    train: int
    validation: int

    def __str__(self) -> str:
        return f"{self.train} generated problems"

    def identity(self) -> dict[str, Any]:
        return {"generate": [self.train, self.validation]}


Source = Hub | Files | Generated


def parse(tree: Mapping[str, Any], folder: Path) -> Source:
    if "hub" in tree:
        return Hub(**tree["hub"])
    if "generate" in tree:
        return Generated(**tree["generate"])
    return Files((folder / Path(tree["path"]).expanduser()).resolve())


def _named(files: list[Path], words: tuple[str, ...]) -> list[Path]:
    """The files named after the first of `words` that names any: one file, or its numbered shards."""
    for word in words:
        if found := [path for path in files if word in re.split(r"[^a-z]+", path.stem.lower())]:
            if len({re.sub(r"\d+", "", path.name) for path in found}) > 1:
                message = f"The {word} split could be {either(path.name for path in found)}."
                raise refusal("data", message, "Keep one of them in the folder.")
            return found
    return []
