"""`recipe doctor` with the real trainers. tests/e2e/test_ray.py has it on two nodes."""

import json

import pytest

from rl_recipes.jobs import selection
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools.doctor import request
from support import ROOT, real, tiny

TRAINING = {"chunked log-probs", "weight sync, all weights", "weight sync, LoRA", "checkpoint"}
MACHINE = {"RAM", "disk", "/dev/shm", "matrix speed", "memory speed"}
SKIPS_SYNCS = """\
from rl_trainer.verl.cpu.rollout import Rollout

update = Rollout.update_weights


async def only_before_training(self, weights, *, global_steps=None, **options):
    weights = [(name, weight.clone()) for name, weight in weights]
    self.first = getattr(self, "first", {})
    weights = self.first.setdefault(options.get("base_sync_done"), weights)
    await update(self, weights, global_steps=global_steps, **options)


Rollout.update_weights = only_before_training
"""


def examine(*arguments, cwd, status=0, env=None):
    empty_hub = {"HF_HUB_CACHE": str(cwd / "hub")}
    done = real.recipe("doctor", *arguments, "--json", cwd=cwd, status=status, env=empty_hub | (env or {}))
    print(done.stderr)
    return json.loads(done.stdout)


def named(result, state):
    return {check["name"] for check in result["checks"] if check["state"] == state}


@pytest.mark.full
def test_the_ppo_target_passes_with_no_model_at_hand(tmp_path):
    result = examine("verl-gsm8k-ppo", "--target", "cpu", cwd=tmp_path)
    assert named(result, "passed") == MACHINE | TRAINING | {"packed attention", "peak memory"}


def test_the_tunix_target_passes_with_no_model_at_hand(tmp_path):
    assert named(examine("tunix-gsm8k-grpo", "--target", "cpu", cwd=tmp_path), "passed") == MACHINE | TRAINING


@pytest.mark.full
def test_a_weight_sync_that_is_skipped_fails_both_kinds(tmp_path):
    settings = {"actor_rollout_ref": {"model.external_lib": "skips_syncs", "actor.use_dynamic_bsz": True}}
    settings["data"] = {"max_prompt_length": 16, "max_response_length": 16}
    (tiny.write_recipe(tmp_path, "verl", settings) / "skips_syncs.py").write_text(SKIPS_SYNCS)
    result = examine("tiny", cwd=tmp_path, status=1)
    failed = {check["name"]: check["fix"] for check in result["checks"] if check["state"] == "failed"}
    assert failed.keys() == {"weight sync, all weights", "weight sync, LoRA"}
    assert all("other weights" in fix for fix in failed.values())


@pytest.mark.full
def test_an_all_reduce_on_the_wrong_interface_fails(tmp_path):
    script = (
        "from rl_trainer.doctor.quick import Needs\nfrom rl_trainer.verl.doctor import network\n"
        "sizes = dict.fromkeys(['device_gib', 'driver', 'memory_gib', 'shm_gib', 'checkpoint_gib'], 0)\n"
        "print(network.check(Needs(kind='cpu', device='cpu', devices=2, nodes=1, **sizes)).state)"
    )
    for interface, state in [("lo", "passed"), ("absent0", "failed")]:
        printed = real.inside("verl-cpu@v1", "-c", script, env={"GLOO_SOCKET_IFNAME": interface})
        assert printed.split()[-1] == state


@pytest.mark.full
def test_each_of_tunixs_checks_fails_on_a_fault():
    asked = request.of(selection.resolve(Selection("tunix-gsm8k-grpo", "cpu", overrides=["mesh.fsdp=2"])))
    variables = {"DOCTOR_REQUEST": json.dumps(asked), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    variables |= {"TPU_SKIP_MDS_QUERY": "1", "WANDB_MODE": "disabled"}
    assert " passed" in real.pytest_inside(
        "tunix-cpu@v1", ROOT / "tests/trainer/tunix_doctor", "--disable-warnings", env=variables
    )
