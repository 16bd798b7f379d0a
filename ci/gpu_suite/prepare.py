"""Fills .gpu/ with what a bare machine lacks: packages at the lock's versions, and the plan."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from gpu_suite import PACKAGES, PLAN, ROOT, code_hash, plan
from rl_recipes import images
from rl_recipes.base import hashing
from rl_recipes.images import environments

LIMIT = 50 * 2**20
BROUGHT = (
    # The machine has these too, but verl refuses a newer transformers, and the results are to be the image's.
    *("transformers", "tokenizers", "peft", "accelerate"),
    *("verl", "codetiming", "wrapt", "pillow", "requests", "urllib3", "charset-normalizer"),
    *("hydra-core", "omegaconf", "antlr4-python3-runtime"),
    *("tensordict", "pyvers", "orjson", "cloudpickle", "importlib-metadata", "zipp"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
)


def prepare() -> None:
    locked = images.load("verl-cuda")
    pins = [_pin(name, locked.lock) for name in BROUGHT]
    requirements = "".join([*pins, Path(__file__).with_name("pytest.txt").read_text()])
    PLAN.parent.mkdir(exist_ok=True)
    _fetch(requirements, locked.python)
    fields = {
        "commit": _git("rev-parse", "HEAD"),
        "uncommitted": bool(_git("status", "--porcelain", "--untracked-files=no")),
        "code": code_hash(),
        "python": locked.python,
        "torch": locked.packages["torch"],
        **plan.for_each_device(),
    }
    PLAN.write_text(json.dumps(fields))
    print(
        f"{PLAN.parent} holds the plan and {PACKAGES.stat().st_size / 2**20:.1f} MiB of packages.", flush=True
    )


def _pin(name: str, lock: str) -> str:
    """The package's lines in the lock, with their hashes."""
    found = re.search(rf"^{re.escape(name)}==.*\n(?: +--hash.*\n)+", lock, re.MULTILINE)
    return found[0] if found else sys.exit(f"The lock no longer has {name}. Take it out of {__file__}.")


def _fetch(requirements: str, python: str) -> None:
    """The wheels travel installed, in one archive: antlr4 has no wheel, and the machine may lack pip."""
    key = hashing.of_value([requirements, python])[:16].encode()
    if zipfile.is_zipfile(PACKAGES):
        with zipfile.ZipFile(PACKAGES) as archive:
            if archive.comment == key:
                return
    with tempfile.TemporaryDirectory() as name:
        wanted, site = Path(name, "requirements.txt"), Path(name, "site")
        wanted.write_text(requirements)
        machine = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_28"]
        options = ["--quiet", "--no-deps", "--require-hashes", "--python", sys.executable, "--link-mode=copy"]
        command = [
            *environments.uv(),
            "pip",
            "install",
            *options,
            *machine,
            f"--target={site}",
            f"-r{wanted}",
        ]
        if subprocess.run(command).returncode:
            sys.exit("uv could not fetch the packages; its reason is above.")
        shutil.rmtree(site / "bin", ignore_errors=True)
        made = Path(shutil.make_archive(str(site), "zip", site))
        if (size := made.stat().st_size) > LIMIT:
            sys.exit(
                f"The packages take {size / 2**20:.0f} MiB, and at most {LIMIT >> 20} may be brought along."
            )
        with zipfile.ZipFile(made, "a") as archive:
            archive.comment = key
        shutil.move(made, PACKAGES)


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()
