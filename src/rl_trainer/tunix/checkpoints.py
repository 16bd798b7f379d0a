"""How Orbax lays its checkpoints out. This is a `rl_trainer.checkpoints.Layout`."""

import shutil
from pathlib import Path


def saved(folder: Path) -> dict[int, Path]:
    return {
        int(path.name): path for path in (folder / "checkpoints/actor").glob("*") if path.name.isdecimal()
    }


def is_pruned(checkpoint: Path) -> bool:
    return False


def is_finished(checkpoint: Path) -> bool:
    """Return True, since Orbax renames a folder to the bare step only once it is whole."""
    return True


def is_cut_short(file: Path) -> bool:
    """Return whether a manifest is shorter than it says, or a data file, which states no length, is empty."""
    with file.open("rb") as opened:
        head = opened.read(12)
    if file.name == "manifest.ocdbt":
        return int.from_bytes(head[4:], "little") != file.stat().st_size or not head
    return not head and file.parent.name == "d"


def holds_weights(name: str) -> bool:
    return not name.startswith("optimizer_state/")


def resume_from(folder: Path, step: int | None) -> None:
    for path in (folder / "checkpoints/actor").glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path)
