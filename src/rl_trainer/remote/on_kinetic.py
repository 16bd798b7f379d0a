"""The function that Kinetic's runner calls. It is pickled by name, so the Pythons' versions may differ."""

import os
import subprocess
import sys
from pathlib import Path


def train(output: str, job: str) -> None:
    # A process of its own sees none of the packages that the image keeps beside Kinetic's runner.
    path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    command = [sys.executable, "-m", "rl_trainer.remote.node", output, job, f"--parent={os.getpid()}"]
    if code := subprocess.run(command, env=variables).returncode:
        raise RuntimeError(f"The run ended with status {code}. `recipe status {output}` says why.")
