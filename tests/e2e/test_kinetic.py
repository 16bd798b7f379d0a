"""The Kinetic launcher against a real API server. The tests stand in for the kubelet."""

import io
import json
import re
import shutil
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from support import ROOT, clusters, kubernetes, real, stand_in, tiny
from support.kubernetes import CANARY, NAMESPACE, SITE
from support.stand_in import wait_for

JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
GKE = {"project": kubernetes.PROJECT, "zone": kubernetes.ZONE, "cluster": kubernetes.CLUSTER}
BUCKET = f"gs://{kubernetes.JOBS_BUCKET}/named"  # The emulator has no other.


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with clusters.lab(tmp_path_factory.mktemp("lab")) as made:
        yield made


@pytest.fixture(scope="module")
def kinetic(lab):
    server = kubernetes.serve(lab)
    kubernetes.serve_google(lab)
    return server


def run_pod(lab, server, job, python, **variables):
    """Run a Job's command with Kinetic's real runner, and report how it ended."""
    container = server.request("GET", f"{JOBS}/kinetic-{job}")["spec"]["template"]["spec"]["containers"][0]
    assert container["command"] == ["python3", "-u", "/app/remote_runner.py"]
    runner = shutil.copy(
        next(lab.python.parents[1].glob("lib/*/site-packages/kinetic/runner/remote_runner.py")), lab.folder
    )
    process = lab.serve(
        job, python, "-u", runner, *container["args"], **server.variables(container), **variables
    )
    outcome = "failed" if process.wait(900) else "succeeded"
    server.report(f"{JOBS}/kinetic-{job}", startTime=f"{datetime.now(UTC):%FT%TZ}", **{outcome: 1})
    return outcome


@pytest.mark.parametrize("trainer", ["stand-in", pytest.param("tunix", marks=pytest.mark.full)])
def test_kinetics_runner_trains_and_a_second_job_resumes_from_the_bucket(lab, kinetic, repository, trainer):
    marker = repository / "runs/failed-once"
    if trainer == "tunix":
        # The reward fails once, when a checkpoint is whole.
        fail = f"    if glob.glob('checkpoints/actor/[1-9]') and not os.path.exists({str(marker)!r}):\n"
        fail += f"        open({str(marker)!r}, 'w')\n        raise KeyError('once')\n"
        task = "import glob, os\n" + tiny.TASK.replace("    return sum(", fail + "    return sum(")
        tiny.write_recipe(repository, "tunix", clusters.tunix_hparams(steps=4), task=task)
        python, variables, framework = real.python_of("tunix-cpu@v1"), {}, "tunix"
    else:
        tiny.write_recipe(repository, "verl", stand_in.HPARAMS)
        (folder := repository / "cache/verl/trainer").mkdir(parents=True)
        (folder / "main_ppo.py").write_text(stand_in.TRAINER)
        at_each_step = "print(os.environ['JUDGE_KEY']); assert (attempt, step) != (0, 3)"
        python, variables, framework = (
            lab.python,
            {"PYTHONPATH": repository / "cache", "STAND_IN": at_each_step},
            "verl",
        )
    kubernetes.pretend_pushed(f"{framework}-cpu@v1", "kinetic")
    (repository / ".env").write_text(f"JUDGE_KEY={CANARY}")
    emulator = {"STORAGE_EMULATOR_HOST": lab.variables["STORAGE_EMULATOR_HOST"]}
    settings = {
        "bucket": BUCKET,
        "secrets": ["JUDGE_KEY"],
        "scratch": str(repository / "cache/scratch"),
        "environment": emulator,
    }
    clusters.write_site(repository, lab, **SITE, **GKE, **settings)

    run = lab.json("tiny", "--on", "kinetic", "--detach", env={"JUDGE_KEY": CANARY})
    first, output = run["attempts"][0]["handle"]["job"], run["plan"]["output"]
    assert output.startswith(f"gs://{kubernetes.JOBS_BUCKET}/")
    assert run_pod(lab, kinetic, first, python, **variables) == "failed", lab.log(first)
    wait_for(lambda: "failed after" in Path(run["plan"]["folder"], "runner.log").read_text())

    resumed = lab.json("resume", output, "--detach", env={"RECIPE_CACHE": repository / "cache/elsewhere"})
    second = resumed["attempts"][1]
    assert second["resumed_from"], lab.log(first)
    assert run_pod(lab, kinetic, second["handle"]["job"], python, **variables) == "succeeded"
    wait_for(lambda: "succeeded after" in Path(resumed["plan"]["folder"], "runner.log").read_text())

    stored = lab.stored(f"gs://{kubernetes.JOBS_BUCKET}")
    own = output.partition(f"{kubernetes.JOBS_BUCKET}/")[2]
    assert json.loads(stored[f"{own}/run.json"])["state"] == "succeeded"
    assert [json.loads(line)["step"] for line in stored[f"{own}/metrics.jsonl"].splitlines()] == [1, 2, 3, 4]
    assert not re.search(r"[Ss]tep[: ]1\b", stored[f"{own}/train.log"][second["log_offset"] :].decode())
    assert ".env" not in zipfile.ZipFile(io.BytesIO(stored[f"{first}/context.zip"])).namelist()
    assert f"{first}/payload.pkl" in stored
    assert not [name for name, content in stored.items() if CANARY.encode() in content]
    assert CANARY not in lab.log(first) + json.dumps(kinetic.request("GET", JOBS))


@pytest.mark.full
def test_our_job_is_kinetics_own_with_additions_and_its_commands_list_it(lab, kinetic, repository):
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS)
    kubernetes.pretend_pushed("verl-cpu@v1", "kinetic")
    clusters.write_site(repository, lab, **SITE, **GKE, bucket=BUCKET, secrets=[])
    run = lab.json("tiny", "--on", "kinetic", "--detach", "--tag", "listed")
    lab.run(ROOT / "tests/e2e/kinetic_oracle.py", run["plan"]["output"])
    assert lab.json("cancel", run["id"], "--yes")["state"] == "cancelled"


@pytest.mark.full
def test_a_run_on_this_machine_keeps_its_output_in_cloud_storage(lab, kinetic, repository, monkeypatch):
    stand_in.install(repository, monkeypatch)
    uri = f"gs://{kubernetes.JOBS_BUCKET}/local"
    lab.recipe("tiny", "--output", uri, env={"STAND_IN": "assert step < 3"}, status=1)
    shutil.rmtree(repository / "cache/work")
    assert lab.json("resume", uri)["attempts"][1]["resumed_from"] == "checkpoints/global_step_2"
    assert lab.stored(uri)["checkpoints/global_step_4/actor/weights"] == b"4"
