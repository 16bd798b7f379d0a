"""Runs the suite in an environment that has no more than a bare machine: links into the locked CPU one."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from gpu_suite import ROOT
from gpu_suite.prepare import BROUGHT
from rl_recipes import images
from rl_recipes.images import environments

INSTALLED = ("torch", "transformers", "peft", "accelerate")
"""The machine has these and what they depend on. It also has JAX, which nothing here uses."""


def run(names: list[str], output: Path, *, rehearsal: bool) -> int:
    locked = images.load("verl-cpu")  # Its torch is the CUDA build.
    python = environments.ensure(locked.requirements, locked.python, str(locked))
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        site = Path(f"lib/python{locked.python}/site-packages")
        for name in _entries(python.parents[1] / site):
            (folder / site / name).symlink_to(python.parents[1] / site / name)
        command = [f"{folder}/bin/python", str(ROOT / "ci/gpu"), "run", *names, "--output", str(output)]
        if rehearsal:
            for earlier in (output, output.with_suffix(".log")):
                earlier.unlink(missing_ok=True)
            command = _offline([*command, "--cpu"])
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, env=variables).returncode


def _entries(site: Path) -> set[str]:
    """The files and folders in `site` that the machine has too, less those that are brought along."""
    installed = {_normal(each.name): each for each in metadata.distributions(path=[str(site)])}
    wanted, found = list(INSTALLED), set()
    while wanted:
        if (name := wanted.pop()) in installed and name not in found:
            found.add(name)
            wanted += _needs(installed[name].requires or ())
    files = (file for name in found - set(BROUGHT) for file in installed[name].files or ())
    return {file.parts[0] for file in files} - {"..", "__pycache__"}


def _needs(requirements: Iterable[str]) -> list[str]:
    return [
        _normal(re.split(r"[^\w.-]", each)[0]) for each in requirements if not re.search(r"extra *==", each)
    ]


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _offline(command: list[str]) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "-", *command]
