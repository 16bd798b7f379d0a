"""The KubeRay launcher against a real API server. The tests stand in for the kubelet and the operator."""

import json
import subprocess

import pytest

from rl_recipes import api
from rl_recipes.base import catalog
from rl_recipes.jobs import recipe
from support import ROOT, clusters, kubernetes, ray_cluster, stand_in, tiny
from support.kubernetes import CANARY, NAMESPACE, SITE
from support.stand_in import wait_for

RAY_JOBS = f"/apis/ray.io/v1/namespaces/{NAMESPACE}/rayjobs"
EVERYTHING = {
    "format_version": 1,
    "bucket": "s3://runs/all",
    "queue": "gpus",
    "service_account": "kinetic",
    "image_pull_secret": "pull",
    "secrets": ["JUDGE_KEY"],
    "environment": {"NCCL_IB_HCA": "mlx5", "NCCL_IB_GID_INDEX": 3},
    "resources": {"disk_gib": 500, "extra": {"rdma/ib": 1}},
    "mounts": [{"path": "/mnt/a", "claim": "a"}, {"path": "/mnt/b", "nfs": "nas:/b", "read_only": True}],
    "tolerations": [{"key": "team", "value": "rl", "effect": "NoSchedule"}],
    "node_selector": {"pool": "fast"},
    "annotations": {"k8s.v1.cni.cncf.io/networks": "rdma"},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with clusters.lab(tmp_path_factory.mktemp("lab")) as made:
        yield made


@pytest.fixture(scope="module")
def kuberay(lab, shared):
    """The lab's API server, with KubeRay's own definition of a RayJob."""
    server = kubernetes.serve(lab)
    definition = (shared / "kuberay/ray.io_rayjobs.yaml").read_text()
    server.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition, kind="application/yaml"
    )
    wait_for(lambda: "items" in server.request("GET", RAY_JOBS))
    return server


def assert_no_secret(lab, output, *texts):
    assert not [name for name, content in lab.stored(output).items() if CANARY.encode() in content]
    assert CANARY not in "".join(map(str, texts))


def test_the_server_accepts_every_recipes_rayjob_and_its_pods(kuberay, repository):
    (repository / "site.yaml").write_text(json.dumps(EVERYTHING | {k: v for k, v in SITE.items() if v}))
    strict = "?dryRun=All&fieldValidation=Strict"
    for entry in catalog.entries("recipe"):
        for target in recipe.load(str(entry)).targets:
            rayjob = api.dry_run(str(entry), target=target, on="kuberay", tags={"campaign": "a"})["manifest"]
            kuberay.create(RAY_JOBS + strict, rayjob)
            spec = rayjob["spec"]["rayClusterSpec"]
            groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
            for pod in (*(group["template"] for group in groups), rayjob["spec"]["submitterPodTemplate"]):
                pod["metadata"]["name"] = "trial"
                kuberay.create(f"/api/v1/namespaces/{NAMESPACE}/pods{strict}", pod)
    rayjob["spec"]["entryPoint"] = "misspelt"
    assert "unknown field" in kuberay.request("POST", RAY_JOBS + strict, rayjob)["message"]


def test_a_namespace_that_forbids_ipc_lock_is_found_before_submitting(lab, kuberay, repository):
    strict = {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "baseline"}}
    kuberay.create("/api/v1/namespaces", {"apiVersion": "v1", "kind": "Namespace", "metadata": strict})
    kuberay.create("/api/v1/namespaces/strict/serviceaccounts", {"metadata": {"name": "default"}})
    targets = {"gpus": {"hardware": "h100x1", "nodes": 2, "image": "verl-cuda@v2"}}
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS, targets=targets)
    kubernetes.pretend_pushed("verl-cuda@v2")

    def fixes_for_the_pod(**resources):
        # The namespace has no Secret, so the launch is refused either way.
        clusters.write_site(repository, lab, **SITE | {"namespace": "strict"}, resources=resources)
        refused = lab.json("tiny", "--target", "gpus", "--on", "kuberay", status=2)["problems"]
        assert any("has no Secret" in each["message"] for each in refused)
        return [each["fix"] for each in refused if each["key"] == "pod"]

    (fix,) = fixes_for_the_pod()
    assert "ipc_lock: false" in fix
    assert fixes_for_the_pod(ipc_lock=False) == []


def test_a_rayjob_is_confirmed_submitted_once_and_cancelled(lab, kuberay, repository):
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS)
    reference = kubernetes.pretend_pushed("verl-cpu@v1")
    wrong = {
        "secrets": ["ABSENT_KEY"],
        "queue": "none",
        "service_account": "nobody",
        "mounts": [{"path": "/a", "claim": "a"}],
    }
    clusters.write_site(repository, lab, **SITE, **wrong)
    refused = lab.json("tiny", "--on", "kuberay", status=2)["problems"]
    assert {each["key"] for each in refused if each["severity"] == "error"} == {
        "pod",
        "ABSENT_KEY",
        "mounts",
        "--queue",
    }

    clusters.write_site(repository, lab, **SITE, secrets=["JUDGE_KEY"])
    planned = lab.json("tiny", "--on", "kuberay", "--dry-run")
    run = lab.json("tiny", "--on", "kuberay", "--detach", env={"JUDGE_KEY": CANARY})
    assert (
        "is waiting: its Ray cluster is starting" in lab.recipe("tiny", "--on", "kuberay", "--detach").stderr
    )
    (rayjob,) = kuberay.request("GET", RAY_JOBS)["items"]
    assert rayjob["spec"]["entrypoint"] == planned["manifest"]["spec"]["entrypoint"]
    assert (
        rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["image"]
        == reference
    )
    assert lab.json("cancel", run["id"], "--yes")["state"] == "cancelled"
    assert kuberay.request("GET", RAY_JOBS)["items"] == []
    assert_no_secret(lab, run["plan"]["output"], rayjob, planned, run)


@pytest.mark.full
def test_what_keeps_a_rayjob_from_running_is_named(lab, kuberay, repository):
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS)
    kubernetes.pretend_pushed("verl-cpu@v1")
    clusters.write_site(repository, lab, **SITE)
    for flags, words in [
        (["--cluster", "down"], "The cluster down cannot be used"),
        (["--cluster", "stranger"], "answers 403"),
        (["--cluster", "absent"], "The cluster absent cannot be used"),
        (["--namespace", "absent"], 'namespaces "absent" not found'),
    ]:
        assert words in lab.recipe("tiny", "--on", "kuberay", *flags, status=2).stderr

    run = lab.json("tiny", "--on", "kuberay", "--detach")
    path = f"{RAY_JOBS}/{run['attempts'][0]['handle']['job']}"
    kuberay.report(path, jobDeploymentStatus="Failed", message="The head never became ready")
    cause = wait_for(lambda: lab.json("status", run["id"])["cause"])
    assert "The head never became ready" in cause["message"]
    kuberay.request("DELETE", path)


@pytest.mark.full
def test_the_manifests_entry_point_trains(lab, kuberay, repository):
    trainer = {"total_training_steps": 2, "save_freq": 1, "val_before_train": False}
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS | {"trainer": trainer})
    kubernetes.pretend_pushed("verl-cpu@v1")
    clusters.write_site(
        repository,
        lab,
        **SITE,
        scratch=str(lab.folder / "scratch"),
        secrets=[*clusters.BUCKET_KEYS, "JUDGE_KEY"],
    )
    run = lab.json("tiny", "--on", "kuberay", "--detach")
    path = f"{RAY_JOBS}/{run['attempts'][0]['handle']['job']}"
    spec = kuberay.request("GET", path)["spec"]
    container = spec["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]
    of_the_image = {"PYTHONPATH": ROOT / "src"}
    with ray_cluster.serve(lab, nodes=1, **kuberay.variables(container), **of_the_image) as cluster:
        probe = container["readinessProbe"]["httpGet"]
        ready = [
            "curl",
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            f"http://127.0.0.2:{probe['port']}{probe['path']}",
        ]
        wait_for(lambda: lab.bucket.run(*ready).returncode == 0, 60)
        kuberay.report(path, jobDeploymentStatus="Running", jobStatus="RUNNING")
        (repository / "runs/env.yaml").write_text(spec["runtimeEnvYAML"])
        options = f"--address {ray_cluster.DASHBOARD} --runtime-env runs/env.yaml"
        command = f"ray job submit {options} -- {spec['entrypoint']}"
        variables = lab.environment(**cluster.environment())
        done = subprocess.run(
            lab.bucket.beside("bash", "-c", command), env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    kuberay.report(path, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
    status = wait_for(lambda: (found := lab.json("status", run["id"]))["state"] != "running" and found)
    assert (status["state"], status["steps"]) == ("succeeded", 2)
    assert "step:2 - " in done.stdout
    assert_no_secret(lab, run["plan"]["output"], spec, done.stdout)
    kuberay.request("DELETE", path)
