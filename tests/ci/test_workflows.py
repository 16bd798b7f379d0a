"""What the GitHub workflows ask for can be done. `ci/lint-workflows` checks their syntax."""

import json
import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from support import ROOT

RUNNERS = "l4x1, h100x1, h100x4, h100x8, v5e-1, v5e-8, v6e-8"


def step_that_runs(words, workflow, job):
    steps = YAML(typ="safe").load(ROOT / ".github/workflows" / workflow)["jobs"][job]["steps"]
    (step,) = (step for step in steps if words in step.get("run", ""))
    return step


def matrix(secrets):
    """Return the launcher of each `recipe:target` that ci/matrix would train, and its warnings."""
    command = [sys.executable, "ci/matrix", "--runners", RUNNERS, "--secrets", " ".join(secrets)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    targets = json.loads(done.stdout.partition("targets=")[2])
    return {f"{each['recipe']}:{each['target']}": each["launcher"] for each in targets}, done.stderr


@pytest.fixture(scope="module")
def passed_secrets():
    variables = step_that_runs("--target", "accelerators.yml", "train")["env"]
    return {name for name, value in variables.items() if value == f"${{{{ secrets.{name} }}}}"}


def test_with_the_workflows_secrets_every_target_trains_and_a_sandbox_is_outside_docker(passed_secrets):
    launchers, warnings = matrix(passed_secrets)
    assert warnings == ""
    assert launchers["verl-simuser-grpo@v2:h100x8-adk"] == "docker"
    assert {label for label, launcher in launchers.items() if launcher != "docker"} == {
        "verl-terminal-grpo@v1:h100x8",
        "verl-terminal-grpo@v2:h100x8",
    }


def test_a_target_whose_secret_is_missing_is_left_out_with_a_warning():
    launchers, warnings = matrix([])
    assert "verl-simuser-grpo@v2:h100x8" in launchers
    assert not [label for label in launchers if label.endswith("-adk") or label.startswith("tunix")]
    assert "verl-simuser-grpo@v2:h100x8-adk is not trained. Add the secret GOOGLE_API_KEY." in warnings
    assert "tunix-gsm8k-grpo@v2:v5e-1 is not trained. Add the secret HF_TOKEN." in warnings


def test_the_matrix_is_told_of_every_secret_that_training_gets(passed_secrets):
    announced = step_that_runs("ci/matrix", "accelerators.yml", "affected")["env"]["SECRETS"]
    assert set(re.findall(r"secrets\.(\w+) != '' && '\1'", announced)) == passed_secrets


def test_github_leaves_out_the_tests_on_outside_files_and_our_own_ci_runs_them():
    assert step_that_runs("$SCRIPT", "checks.yml", "components")["run"].endswith('"$SCRIPT" tests/e2e')
    assert "ci/components tests/e2e tests/external" in (ROOT / ".ci/run").read_text()
