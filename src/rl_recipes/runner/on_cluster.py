"""Starts a checked job on a cluster, once all that can be confirmed from here has been."""

from collections.abc import Iterator
from dataclasses import replace

from rl_recipes.base import console
from rl_recipes.base.problems import Problem, refuse_errors, warnings_if_forced
from rl_recipes.jobs.job import Job
from rl_recipes.launchers import cluster
from rl_recipes.launchers.cluster import UNPUSHED, planning, revision
from rl_recipes.runner import cluster_jobs, outputs, remote, staging
from rl_recipes.runs import buckets
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.record import Record
from rl_trainer import machine
from rl_trainer.durable import KEEP


def run(job: Job, planned: Plan, warnings: list[Problem], *, force: bool, detach: bool) -> Record:
    earlier = outputs.earlier(planned)
    if earlier and (rejoined := remote.rejoin(earlier, force=force, detach=detach)):
        return rejoined
    if earlier and UNPUSHED in planned.image and planned.launcher == earlier.plan.launcher:
        # The fingerprint has shown that its lock is the same.
        planned = replace(planned, image=earlier.plan.image)
    if earlier and not job.model.folder:
        revision_then = earlier.inputs.get("model_revision") or job.model.revision
        job = replace(job, model=replace(job.model, revision=revision_then))
    refuse_errors(planning.unready(job, planned))
    confirm(planned, force=force)
    if force:
        planned = without_node_checks(planned)
    fetched = staging.fetch(job, weights=False, rows=not (earlier and earlier.inputs))
    staging.report(job, warnings, fetched)

    if earlier and cluster_jobs.is_live(earlier):  # Only now that another cluster has answered.
        remote.give_up(earlier)

    def stage(current: Record) -> Record:
        revision.store_diff(job, planned)
        return replace(current, inputs=staging.stage(job, fetched, planned.folder, current.inputs))

    return remote.start(planned, stage, detach)


def without_node_checks(planned: Plan) -> Plan:
    return replace(planned, resources=planned.resources | {"needs": None})


def confirm(planned: Plan, *, force: bool = False) -> None:
    """Ask the cluster, the registry and the disk. `force` overrules all but a cluster out of reach."""
    problems = [*cluster.load(planned.launcher).preflight(planned), *_room(planned)]
    if "reference" in planned.image:
        from rl_recipes.images import presence  # It imports Docker's SDK.

        problems += presence.problems(planned.image["reference"])
    console.report(refuse_errors(warnings_if_forced(problems, force)))


def _room(planned: Plan) -> Iterator[Problem]:
    """A bucket has no size to ask for. Only a disk that cannot take even one checkpoint is refused."""
    if buckets.is_uri(planned.output):
        return
    free, each = machine.free_gib(planned.folder), planned.resources["checkpoint_gib"]
    if free < (KEEP + 1) * each:
        yield Problem(
            key="disk",
            message=f"{planned.output} has {free:.1f} GiB free, and holds up to {KEEP + 1} checkpoints "
            f"of about {each:.1f} GiB.",
            fix="Free some room, or name another --output.",
            severity="error" if free < each else "warning",
        )
