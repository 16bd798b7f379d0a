"""Trains on a GKE cluster that `kinetic up` made, as a job that Kinetic's own commands list and follow.

Kinetic's SDK packs and uploads the job and Kinetic's runner executes it. The Kubernetes Job is Kinetic's with
what a trainer needs added: /dev/shm, secrets by reference, and the site's mounts and tolerations.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rl_recipes.base import hardware
from rl_recipes.base.problems import Problem, Refused, either, refusal
from rl_recipes.formats.site import Site
from rl_recipes.images import Image
from rl_recipes.jobs.job import Job
from rl_recipes.launchers import Launcher, Status, cluster
from rl_recipes.launchers.cluster import kube, pods
from rl_recipes.runs.plan import CODE, Plan
from rl_recipes.runs.record import ClusterJob
from rl_trainer.remote import on_kinetic

JOB = kube.Kind("batch", "v1", "jobs")

# Our name -> Kinetic's, GKE's label, and the counts that Kinetic has node pools for.
_GPUS = {
    "t4": ("t4", "nvidia-tesla-t4", (1, 2, 4)),
    "v100": ("v100", "nvidia-tesla-v100", (1, 2, 4, 8)),
    "l4": ("l4", "nvidia-l4", (1, 2, 4, 8)),
    "a100-40gb": ("a100", "nvidia-tesla-a100", (1, 2, 4, 8, 16)),
    "a100-80gb": ("a100-80gb", "nvidia-a100-80gb", (1, 2, 4, 8, 16)),
    "h100": ("h100", "nvidia-h100-80gb", (1, 2, 4, 8)),
}
_TPUS = ("v5e-1", "v5e-4", "v5e-8")
"""Kinetic spreads every v6e and v5p slice over several hosts."""

ACCELERATORS = {
    "cpu": "cpu",
    **{f"{ours}x{n}": f"gpu-{theirs}x{n}" for ours, (theirs, _, counts) in _GPUS.items() for n in counts},
    **{name: f"tpu-{name}" for name in _TPUS},
}


class Kinetic(Launcher[ClusterJob]):
    is_remote = True

    def settle(self, site: Site) -> Site:
        """Take the cluster's own registry by default, but not its buckets, since Kinetic empties them."""
        site.require("kinetic", "project", "zone", "cluster")
        region = str(site.zone).rpartition("-")[0]
        location = area if (area := region.partition("-")[0]) in ("us", "asia", "europe") else region
        return replace(
            site,
            namespace=site.namespace or os.environ.get("KINETIC_NAMESPACE") or "default",
            registry=site.registry or f"{location}-docker.pkg.dev/{site.project}/kn-{site.cluster}",
            service_account=site.service_account or "kinetic",
        )

    def variant(self, site: Site, image: Image) -> str:
        if image.prebuilt:
            raise refusal(
                "image", f"{image} is prebuilt, and lacks Kinetic's runner.", "Use an image with a lock."
            )
        return "kinetic"

    def check(self, plan: Plan) -> Iterator[Problem]:
        if plan.nodes > 1 or plan.hardware not in ACCELERATORS:
            wanted = hardware.parse(plan.hardware, plan.nodes)
            message = f"Kinetic has no single machine of {wanted}, and a job uses one."
            fix = f"Take a target with one node of {either([*_GPUS, *_TPUS])}, or use another launcher."
            yield Problem(key="hardware", message=message, fix=fix)
            return
        yield from pods.check(plan, self.manifest(plan, "job")["spec"]["template"], "Job")
        yield from cluster.unused_settings(plan, "queue")
        if plan.output.startswith(f"gs://{_jobs_bucket(plan.site)}/"):
            message = "Kinetic deletes what is in this bucket after 30 days, and with the cluster."
            fix = "Export the model before then, or name a bucket of your own with --bucket."
            yield Problem(key="--output", message=message, fix=fix, severity="warning")

    def manifest(self, plan: Plan, job_name: str) -> dict[str, Any]:
        """At submission, the hashes of the two uploaded files are added to the runner's arguments."""
        site, wanted = plan.site, hardware.parse(plan.hardware, plan.nodes)
        bucket, own = _jobs_bucket(site), {"app": "kinetic", "job-id": job_name}
        variables = {"JOB_ID": job_name, "GCS_BUCKET": bucket}
        pod = pods.trainer(plan, job_name, "kinetic-worker", own_variables=variables, sized=False)
        pod["metadata"]["labels"] |= own | {"job-name": _name(job_name)}
        if wanted.kind == "gpu":
            label = _GPUS[wanted.device.name][1]
            pod["spec"]["nodeSelector"] = {"cloud.google.com/gke-accelerator": label} | site.node_selector
        arguments = []
        for name in ("context.zip", "payload.pkl", "result.pkl"):
            arguments += [f"--{name.partition('.')[0]}-gcs", f"gs://{bucket}/{job_name}/{name}"]
        runner = ["python3", "-u", "/app/remote_runner.py"]
        pod["spec"]["containers"][0] |= {"command": runner, "args": arguments}
        metadata = {"labels": pods.labels(plan, job_name) | own, "annotations": pods.annotations(plan)}
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": _name(job_name), "namespace": site.namespace, **metadata},
            # Kinetic's ten minutes would be too short to learn, the next morning, why a pod was killed.
            "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 7 * 24 * 3600, "template": pod},
        }

    def preflight(self, plan: Plan, job: Job | None) -> Iterator[Problem]:
        body = self.manifest(plan, cluster.job_name(plan, 1))
        yield from _server(plan.site).confirm(plan, JOB, body, body["spec"]["template"])

    def submit(self, plan: Plan, job_name: str) -> ClusterJob:
        os.environ.setdefault("KINETIC_LOG_LEVEL", "ERROR")
        try:
            from kinetic.backend import execution
        except ImportError:
            raise cluster.no_sdk("kinetic") from None
        site, body = plan.site, self.manifest(plan, job_name)

        class Backend(execution.GKEBackend):  # type: ignore[misc]
            def submit_job(self, context: Any) -> None:
                arguments = body["spec"]["template"]["spec"]["containers"][0]["args"]
                arguments += ["--payload-sha256", context.payload_sha256]
                arguments += ["--context-sha256", context.context_sha256]
                _server(site).create(JOB, body)

        context = execution.JobContext(
            func=on_kinetic.train,
            args=(plan.output, job_name),
            kwargs={},
            env_vars={},  # Kinetic would store them in plain text.
            # It uploads this whole folder, so not the user's, with its .env.
            working_dir=str(plan.folder / CODE),
            job_id=job_name,
            accelerator=ACCELERATORS[plan.hardware],
            container_image=plan.image.container,
            project=site.project,
            zone=site.zone,
            cluster_name=site.cluster,
            output_dir=plan.output,
        )
        try:
            execution.submit_remote(context, Backend(site.cluster, site.namespace))
        except Refused:
            raise
        except Exception as error:  # Of gcloud, or of Google's clients.
            raise refusal(
                "cluster", f"Kinetic could not submit the job: {error}", "`kinetic doctor` checks its setup."
            ) from None
        return ClusterJob(job_name, plan.site)

    def status(self, handle: ClusterJob) -> Status:
        if (found := _server(handle.site).get(JOB, _name(handle.job))) is None:
            return Status("absent")
        report = found.get("status", {})
        if "deletionTimestamp" in found["metadata"]:
            return Status("stopped")
        if report.get("succeeded") or report.get("ready"):
            return Status("succeeded" if report.get("succeeded") else "running")
        status = Status("failed") if report.get("failed") else Status("waiting", "its pod is starting")
        return pods.refine(status, _server(handle.site).pods(f"{pods.JOB_LABEL}={handle.job}"))

    def logs(self, handle: ClusterJob) -> str:
        return _server(handle.site).log(f"{pods.JOB_LABEL}={handle.job}")

    def cancel(self, handle: ClusterJob) -> None:
        if self.status(handle).is_live:
            _server(handle.site).delete(JOB, _name(handle.job))


LAUNCHER = Kinetic()


def _name(job_name: str) -> str:
    return f"kinetic-{job_name}"


def _jobs_bucket(site: Site) -> str:
    return f"{site.project}-kn-{site.cluster}-jobs"


def _server(site: Site) -> kube.Server:
    """Connect by the context that `kinetic up` and `gcloud` write."""
    return kube.Server("kinetic", f"gke_{site.project}_{site.zone}_{site.cluster}", str(site.namespace))
