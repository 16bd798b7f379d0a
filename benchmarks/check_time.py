"""How long `recipe check` takes beside verl's own validation of the same command line, in one run.

Usage: hatch run python benchmarks/check_time.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rl_recipes import images
from rl_recipes.images import environments
from rl_recipes.inputs import hub
from rl_recipes.jobs import recipe

ROUNDS = 3
SELECTION = ["verl-gsm8k-ppo", "--target", "h100x1"]
VALIDATE = """
import sys
from hydra import compose, initialize_config_module
from verl.trainer.main_ppo import need_critic, need_reference_policy, validate_config
with initialize_config_module("verl.trainer.config", version_base=None):
    config = compose("ppo_trainer", sys.argv[1:])
validate_config(config, need_reference_policy(config), need_critic(config))
"""


def seconds(command: list[str], variables: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    runner = str(Path(sys.executable).with_name("recipe"))
    plan = json.loads(subprocess.check_output([runner, *SELECTION, "--dry-run", "--json"]))
    locked = images.load("verl-cpu@v1")
    python = environments.ensure(locked.requirements, locked.python, str(locked))
    # verl reads the model's config while it validates, and any model will do for that.
    small = recipe.load(SELECTION[0]).targets["cpu"].model
    model = str(hub.fetch_model(small.id, small.revision, weights=False))
    overrides = [word.replace("inputs/model", model) for word in plan["command"][3:]]
    with tempfile.TemporaryDirectory() as bytecode:
        # As after `pip install`, which compiles the package.
        compiled = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        sides = [
            ([runner, "check", *SELECTION], compiled),
            ([str(python), "-c", VALIDATE, *overrides], os.environ | {"HF_HUB_OFFLINE": "1"}),
        ]
        rounds = [[seconds(*side) for side in sides] for _ in range(1 + ROUNDS)]
    ours, verls = map(median, zip(*rounds[1:], strict=True))
    print(f"recipe check {ours:.2f} s, verl {verls:.1f} s: 1/{verls / ours:.0f} (medians of {ROUNDS})")


if __name__ == "__main__":
    main()
