"""The code that a run carries: the trainer side of its framework, and its task."""

import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

import rl_trainer
from rl_recipes.base import hashing

_PACKAGE = Path(rl_trainer.__file__).resolve().parent


def trainer_files(framework: str) -> dict[str, Path]:
    """Map each path on PYTHONPATH to its source, for the trainer side of one framework."""
    packages = (path for name in ("doctor", "remote", framework) for path in (_PACKAGE / name).rglob("*.py"))
    paths = sorted([*_PACKAGE.glob("*.py"), *packages, *(_PACKAGE / framework).rglob("*.yaml")])
    return {path.relative_to(_PACKAGE.parent).as_posix(): path for path in paths}


def digest(bundle: Mapping[str, Path]) -> str:
    """Hash a bundle's paths and contents."""
    return hashing.of_value({name: hashing.of_text_file(path) for name, path in bundle.items()})


def write(bundle: Mapping[str, Path], folder: Path) -> None:
    """Replace `folder` with a copy of the bundle."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, source in bundle.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        if source.stat().st_mode & stat.S_IXUSR:  # A task may hold programs.
            (folder / name).chmod(0o755)
