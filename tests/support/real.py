"""Running the real command and real trainers, in a network namespace that has only loopback."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from rl_recipes import images
from rl_recipes.images import environments
from rl_trainer import machine
from support import ROOT

RECIPE = str(Path(sys.executable).with_name("recipe"))


def offline(*command):
    """`command` behind a prefix that cuts it off from the network. The process id stays the command's."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [
        "unshare",
        "--net",
        *as_root,
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
        *map(str, command),
    ]


def recipe(*arguments, cwd=ROOT, env=None, network=False, status=0, timeout=1200):
    """Run the installed command, and assert its exit status."""
    command = [RECIPE, *map(str, arguments)] if network else offline(RECIPE, *arguments)
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def series(run, name="metrics"):
    return [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]


def python_of(image_name):
    """The interpreter of an image's environment, which is built if need be."""
    locked = images.load(image_name)
    return environments.ensure(locked.requirements, locked.python, image_name)


def inside(image_name, *arguments, env=None, cwd=ROOT, stdin=None, timeout=1200):
    """Run `python ARGUMENTS` offline in an image's environment, and return its standard output."""
    variables = os.environ | {"PYTHONPATH": str(ROOT / "src"), "HF_HUB_OFFLINE": "1"} | (env or {})
    command = offline(python_of(image_name), *arguments)
    done = subprocess.run(
        command, cwd=cwd, env=variables, input=stdin, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"{done.stdout[-8000:]}\n{done.stderr[-8000:]}"
    return done.stdout


def pytest_inside(image_name, *arguments, env=None):
    """Run tests from tests/trainer in an image's environment, which need not have pytest itself."""
    path = os.pathsep.join(map(str, [ROOT / "src", _pytest_folder()]))
    variables = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""} | (
        env or {}
    )
    return inside(image_name, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, env=variables)


@functools.cache
def _pytest_folder():
    """Links to this environment's pytest, which is pure Python, and to nothing that a lock pins."""
    import pytest

    site = Path(pytest.__file__).parents[1]
    folder = machine.cache() / "pytest-links"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ["pytest", "_pytest", "py.py", "pluggy", "iniconfig"]:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(site / name)
    return folder
