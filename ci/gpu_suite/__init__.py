"""The code of `ci/gpu`.

With the runner's dependencies:
prepare     fills .gpu/ with the packages and the plan
plan        the cases, from the shipped targets
bare        an environment that has only what a bare machine does

With Python alone:
runner      hands the cases to workers, within each part's time
results     the results file and its summary

With torch and the packages that were brought along:
worker      takes cases one after another
cases       what each kind of case does
gpu_tests   finds and runs the tests that need a GPU
stock       the plugin without our log-prob head
stand_ins/  what verl imports and its engine never uses
"""

import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PLAN = ROOT / ".gpu/plan.json"
PACKAGES = ROOT / ".gpu/packages.zip"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rl-recipes/gpu"


def code_hash() -> str:
    """Of the code that runs on the GPU machine, which may have no git to ask."""
    files = sorted(
        path for name in ("src/rl_trainer", "ci/gpu_suite") for path in (ROOT / name).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
