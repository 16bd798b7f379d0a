"""The graph against the kernel's record of the files that a real run opens."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import git, real, stand_in, tiny

HPARAMS = {
    "tunix": {
        "batch_size": 2,
        "rollout_config": {"max_prompt_length": 16, "max_tokens_to_generate": 4},
        "rl_training_config": {"max_steps": 1},
    },
    "verl": stand_in.HPARAMS | {"trainer": {"total_training_steps": 1, "save_freq": 1}},
}
DECLARED = """
import json
from rl_recipes.tools.graph.declare import Graph
(target,) = (node for node in Graph().nodes_of("recipe", "tiny") if node.kind == "target")
print(json.dumps(list(map(str, target.inputs))))
"""


@pytest.mark.parametrize("framework", ["tunix", pytest.param("verl", marks=pytest.mark.full)])
def test_every_repository_file_that_a_run_opens_is_a_declared_input(framework, tmp_path):
    checkout = git.copy_checkout(tmp_path / "checkout")
    # One of each kind of input: a shared task, a module of the recipe's own, a data file and a model folder.
    folder = tiny.write_recipe(checkout, framework, HPARAMS[framework], data={"path": "rows.csv"})
    shared = checkout / "recipes/_tasks/digits/v1"
    shared.mkdir(parents=True)
    (shared / "task.py").write_text("from scores import compute_score\n")
    (folder / "task.py").rename(folder / "scores.py")
    (folder / "rows.csv").write_text("prompt,answer\n" + "".join(f"say {n},digits\n" for n in range(64)))
    described = json.loads((folder / "recipe.yaml").read_text())
    (folder / "recipe.yaml").write_text(json.dumps(described | {"task": "digits@v1"}))
    files = {path for path in checkout.rglob("*") if path.is_file()}

    real.python_of(f"{framework}-cpu@v1")
    # With no bytecode to read, each import opens its source.
    options = {
        "cwd": checkout,
        "env": os.environ | {"PYTHONPATH": str(checkout / "src"), "PYTHONDONTWRITEBYTECODE": "1"},
    }
    trace = ["strace", "-f", "--seccomp-bpf", "-zyqq", "-e", "trace=open,openat", "-o", tmp_path / "trace"]
    subprocess.run(
        real.offline(*trace, real.RECIPE, "tiny", "--output", tmp_path / "run"), check=True, **options
    )
    assert len(real.series(tmp_path / "run")) == 1

    opened = files & set(
        map(Path, re.findall(r"= \d+<(.*)>$", (tmp_path / "trace").read_text(), re.MULTILINE))
    )
    declared = set(
        map(Path, json.loads(subprocess.check_output([sys.executable, "-c", DECLARED], **options)))
    )
    assert {
        folder / "rows.csv",
        checkout / "model/model.safetensors",
        checkout / "src/rl_recipes/runs/plan.py",
    } <= opened
    assert opened - declared == set()
