"""Trains on Kubernetes as a RayJob, for which KubeRay makes a Ray cluster. With a queue, Kueue admits it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rl_recipes.base.problems import Problem, refusal
from rl_recipes.formats.site import Site
from rl_recipes.images import Image, dockerfile
from rl_recipes.jobs.job import Job
from rl_recipes.launchers import Launcher, Status, cluster, ray
from rl_recipes.launchers.cluster import kube, pods
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.record import ClusterJob

RAY_JOB = kube.Kind("ray.io", "v1", "rayjobs")
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
HELPERS = {"ray-head": {"cpu": "1", "memory": "4Gi"}, "ray-job-submitter": {"cpu": "500m", "memory": "1Gi"}}
"""The pods that do not train."""

_QUEUES = [kube.Kind("kueue.x-k8s.io", version, "localqueues") for version in ("v1beta2", "v1beta1")]
_LAYER_PYTHON = "/opt/ray/bin/python"
"""The interpreter that images/templates/kuberay adds to an image whose lock has no Ray."""
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
# This Ray only holds the nodes, so it needs none of the third of their memory that it would take for objects.
_START = {"object-store-memory": str(2**28)}
# The operator's own probes may call wget, which the images lack.
_ALIVE = {
    "httpGet": {"path": "/api/local_raylet_healthz", "port": 52365},
    "initialDelaySeconds": 10,
    "timeoutSeconds": 10,
}
_PROBES = {"readinessProbe": _ALIVE, "livenessProbe": _ALIVE | {"failureThreshold": 60}}


class KubeRay(Launcher[ClusterJob]):
    is_remote = True
    helpers = HELPERS

    def settle(self, site: Site) -> Site:
        site.require("kuberay", "namespace")
        if site.cluster:
            return site
        return replace(site, context=_context(site) or next(iter(kube.contexts()), None))

    def variant(self, site: Site, image: Image) -> str:
        if image.prebuilt:
            message = f"{image} is prebuilt, and lacks the entry point of a RayJob."
            raise refusal("image", message, "Use an image with a lock.")
        return "" if "ray" in image.packages else "kuberay"

    def check(self, plan: Plan) -> Iterator[Problem]:
        return pods.check(plan, _trainer_pod(plan, cluster.job_name(plan, 1)), "RayJob")

    def manifest(self, plan: Plan, job_name: str) -> dict[str, Any]:
        site, labels = plan.site, pods.labels(plan, job_name)
        worker = _trainer_pod(plan, job_name)
        gpus = worker["spec"]["containers"][0]["resources"]["limits"].get(pods.DEVICES["gpu"], "0")
        ray_python = _LAYER_PYTHON if plan.image.variant else "python3"
        trainer_python = dockerfile.WITH_IPC_LOCK if plan.per_node.ipc_lock else None

        def helper(name: str, **more: Any) -> dict[str, Any]:
            container = {
                "name": name,
                "image": plan.image.container,
                "resources": {"requests": HELPERS[name], "limits": HELPERS[name]},
                "env": [{"name": variable, "value": value} for variable, value in _QUIET.items()],
            }
            spec = {**pods.identity(site), "containers": [container | more]}
            return {"metadata": {"labels": labels}, "spec": spec}

        return {
            "apiVersion": "ray.io/v1",
            "kind": "RayJob",
            "metadata": {
                "name": job_name,
                "namespace": site.namespace,
                "labels": labels | ({QUEUE_LABEL: site.queue} if site.queue else {}),
                "annotations": pods.annotations(plan),
            },
            "spec": {
                "entrypoint": ray.entrypoint(plan, job_name, ray_python, trainer_python),
                "runtimeEnvYAML": 'env_vars: {RAY_DEDUP_LOGS: "0"}\n',
                "submissionMode": "K8sJobMode",
                "suspend": bool(site.queue),
                "shutdownAfterJobFinishes": True,
                "backoffLimit": 0,  # The operator would retry an OOM too, so the runner does the retrying.
                "submitterPodTemplate": helper("ray-job-submitter"),
                "rayClusterSpec": {
                    "headGroupSpec": {
                        "rayStartParams": _START
                        | {"dashboard-host": "0.0.0.0", "num-cpus": "0", "num-gpus": "0"},
                        "template": helper("ray-head", **_PROBES),
                    },
                    "workerGroupSpecs": [
                        {
                            "groupName": "trainers",
                            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), plan.nodes),
                            "rayStartParams": _START | {"num-cpus": str(plan.per_node.cpu), "num-gpus": gpus},
                            "template": worker,
                        }
                    ],
                },
            },
        }

    def preflight(self, plan: Plan, job: Job | None) -> Iterator[Problem]:
        site, rayjob = plan.site, self.manifest(plan, job_name := cluster.job_name(plan, 1))
        yield from _server(site).confirm(plan, RAY_JOB, rayjob, _trainer_pod(plan, job_name))
        with suppress(kube.Denied):  # A user need not be allowed to read queues.
            if site.queue and not any(_server(site).get(kind, site.queue) for kind in _QUEUES):
                message = f"{site.namespace} has no LocalQueue {site.queue}, so the job would wait for ever."
                yield Problem(key="--queue", message=message, fix="`kubectl get localqueues` lists them.")

    def submit(self, plan: Plan, job_name: str) -> ClusterJob:
        _server(plan.site).create(RAY_JOB, self.manifest(plan, job_name))
        return ClusterJob(job_name, plan.site)

    def status(self, handle: ClusterJob) -> Status:
        if (found := _server(handle.site).get(RAY_JOB, handle.job)) is None:
            return Status("absent")
        report = found.get("status", {})
        phase, message = report.get("jobDeploymentStatus"), report.get("message", "")
        if "deletionTimestamp" in found["metadata"] or report.get("jobStatus") == "STOPPED":
            return Status("stopped")
        if phase == "Running":
            return Status("running")
        if phase == "Complete" and report.get("jobStatus") == "SUCCEEDED":
            return Status("succeeded")
        if phase in ("Complete", "Failed", "ValidationFailed"):
            status = Status("failed", message)
        elif found["spec"].get("suspend"):
            queue = handle.site.queue
            reason = f"the queue {queue} has not admitted it" if queue else "it is suspended"
            status = Status("waiting", reason)
        else:
            status = Status("waiting", "its Ray cluster is starting")
        return pods.refine(status, _server(handle.site).pods(f"{pods.JOB_LABEL}={handle.job}"))

    def logs(self, handle: ClusterJob) -> str:
        """Fetch the log of the submitter, which outlasts the Ray cluster."""
        return _server(handle.site).log(f"job-name={handle.job}")

    def cancel(self, handle: ClusterJob) -> None:
        """Delete the RayJob, since Kueue would resume a job that was only suspended."""
        if self.status(handle).is_live:
            _server(handle.site).delete(RAY_JOB, handle.job)


LAUNCHER = KubeRay()


def _trainer_pod(plan: Plan, job_name: str) -> dict[str, Any]:
    pod = pods.trainer(plan, job_name, "ray-worker", own_variables=_QUIET)
    pod["spec"]["containers"][0] |= _PROBES
    return pod


def _server(site: Site) -> kube.Server:
    return kube.Server("kuberay", site.cluster or _context(site), str(site.namespace))


def _context(site: Site) -> str | None:
    """A colleague's kubeconfig may call the cluster something else, and then their current context counts."""
    return site.context if site.context and site.context in kube.contexts() else None
