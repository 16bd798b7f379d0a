"""Which of Orbax's checkpoints a run can go on from."""

import shutil
from pathlib import Path


def latest_checkpoint(folder: Path) -> Path | None:
    """Orbax writes under a longer name, and renames the folder to the bare step once it is whole."""
    complete = [path for path in (folder / "checkpoints" / "actor").glob("*") if path.name.isdecimal()]
    return max(complete, key=lambda path: int(path.name), default=None)


def rewind(folder: Path) -> None:
    for path in (folder / "checkpoints" / "actor").glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path)
