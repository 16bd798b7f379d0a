"""The ways to start a run: from a job, from where it stopped, or afresh from its record."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rl_recipes import checks, launchers
from rl_recipes.base import console
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, refusal, refuse_errors, warnings_if_forced
from rl_recipes.checks import preflight
from rl_recipes.estimates import verdict
from rl_recipes.formats import site
from rl_recipes.jobs import errata, selection
from rl_recipes.jobs.job import Job, RecordedSelection
from rl_recipes.launchers import cluster
from rl_recipes.launchers.cluster import planning
from rl_recipes.runner import cluster_jobs, driver, on_cluster, outputs, remote, rewinding, staging
from rl_recipes.runs import buckets, plan, record
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.record import Record
from rl_trainer.supervise import LOG


def make_plan(
    job: Job,
    launcher: str,
    output: str | None,
    retries: int,
    tags: Mapping[str, str],
    site_flags: Mapping[str, Any],
    recorded_site: Mapping[str, Any] | None = None,
) -> tuple[Plan, list[Problem]]:
    """The plan for any launcher, and the warnings of a cluster's."""
    planned = replace(plan.make(job, launcher, output, retries), tags=dict(tags))
    if launcher not in launchers.CLUSTERS:
        refuse_errors(preflight.one_machine(job))
        own = {"registry": site_flags.get("registry") or (recorded_site or {}).get("registry")}
        own = own if launcher == "docker" and own["registry"] else {}
        unused = [
            f"--{name.replace('_', '-')}" for name, value in site_flags.items() if value and name not in own
        ]
        message, fix = f"--on {launcher} does not use it.", "Name a cluster with --on."
        warnings = [Problem(key=flag, message=message, fix=fix, severity="warning") for flag in unused]
        return replace(planned, site=own), warnings
    return planning.place(job, planned, site.load(site_flags, recorded_site), output)


def prepare(job: Job, launcher_name: str = "local") -> None:
    """Fetch and build all that a run needs. This may be a login node, so its hardware only draws warnings."""
    launcher = launchers.load(launcher_name)
    if launcher_name in launchers.CLUSTERS:
        fix = "Push its image with `recipe image push`, or leave --on out to build its environment here."
        raise refusal("--on", "A cluster's nodes fetch what they need when the job starts.", fix)
    warnings = refuse_errors(verdict.with_memory_as_warning(checks.check(job)))
    hardware = [replace(problem, severity="warning") for problem in launcher.preflight(job)]
    room = preflight.disk(job, launcher.downloads(job), None)
    console.report(refuse_errors([*preflight.credentials(job), *room, *hardware]))
    _fetch(job, warnings)
    launcher.prepare(job, plan.make(job, launcher_name))


def run(
    job: Job, planned: Plan, warnings: list[Problem], *, force: bool = False, detach: bool = False
) -> Record:
    """Train a checked job, or go on with it if it was begun. `force` overrules the machine's checks."""
    if planned.launcher in launchers.CLUSTERS:
        return on_cluster.run(job, planned, warnings, force=force, detach=detach)
    launcher = launchers.load(planned.launcher)
    if (earlier := outputs.earlier(planned)) and earlier.state == "succeeded":
        return earlier
    if earlier and cluster_jobs.is_live(earlier):
        raise refusal("--output", f"{earlier.plan.id} is on a cluster.", "Cancel it first, or name another.")
    if earlier and not job.model.folder:
        # A model that the recipe leaves unpinned may have moved on since the run began.
        revision = earlier.inputs.get("model_revision") or job.model.revision
        job = replace(job, model=replace(job.model, revision=revision))
    console.report(_require_machine(job, planned, force))
    fetched = _fetch(job, warnings, rows=not (earlier and earlier.inputs))
    planned = launcher.prepare(job, planned)
    console.report(refuse_errors(warnings_if_forced(launcher.inspect(job, planned), force)))

    def stage(current: Record) -> Record:
        return replace(current, inputs=staging.stage(job, fetched, planned.folder, current.inputs))

    return _start(planned, stage, detach)


def _require_machine(job: Job, planned: Plan, force: bool) -> list[Problem]:
    """Returns the warnings."""
    launcher = launchers.load(planned.launcher)
    machine = [*launcher.preflight(job), *preflight.disk(job, launcher.downloads(job), planned.folder)]
    return refuse_errors([*preflight.credentials(job), *warnings_if_forced(machine, force)])


def resume(
    found: Record,
    *,
    step: int | None = None,
    force: bool = False,
    detach: bool = False,
    site_flags: Mapping[str, Any] | None = None,
) -> Record:
    """Go on with a run, provided that its recipe, if that is still there, has not changed."""
    before = found.plan
    step = step or _before_the_damage(found)
    if step is None and (rejoined := remote.rejoin(found, force=force, detach=detach)):
        return rejoined
    if job := selection.resolve_recorded(RecordedSelection(**before.selection)):
        errata.announce(job)
        planned, _ = make_plan(
            job, before.launcher, before.output, before.retries, before.tags, site_flags or {}, before.site
        )
        if step is not None:
            outputs.earlier(planned)  # What can be refused is refused before anything is moved.
            _require_secrets(planned, force=force)
            if planned.launcher not in launchers.CLUSTERS:
                _require_machine(job, planned, force)
            rewinding.to_step(found, step)
        return run(job, planned, [], force=force, detach=detach)
    console.say(f"{before.recipe} is not here, so the run goes on from its own copy of its code and data.")
    if before.launcher in launchers.CLUSTERS:
        here = cluster.load(before.launcher).settle(site.load(site_flags or {}, before.site))
        before = replace(before, site=here.to_json())
        before = on_cluster.without_node_checks(before) if force else before
        refuse_errors(cluster.load(before.launcher).check(before))
    _require_secrets(before)
    if step is not None:
        found = rewinding.to_step(found, step)
    if cluster_jobs.is_live(found):  # Only now that another cluster has answered.
        remote.give_up(found)
    return _start(before.at(before.output), _link_model, detach)


def _before_the_damage(found: Record) -> int | None:
    """If a finished run's last checkpoint has since been damaged, the newest sound step.

    Files that are merely gone do not count, as people delete them to make room.
    """
    checkpoints = found.checkpoint_folder.survey() if found.state == "succeeded" else []
    if not checkpoints or checkpoints[0].state != "damaged":
        return None
    if sound := [each.step for each in checkpoints if each.state == "sound"]:
        return sound[0]
    message = f"Its last checkpoint {checkpoints[0].reason}, and no earlier one is sound."
    raise refusal("run", message, f"Restore that file, or train again with `recipe rerun {found.plan.id}`.")


def cancel(found: Record, confirm: Callable[[Record], None] = lambda _: None) -> Record:
    """Stop a run that has not ended. `confirm` may refuse."""
    on_a_cluster = found.plan.launcher in launchers.CLUSTERS
    if not on_a_cluster and found.state == "running" and not record.is_claimed(found.folder):
        raise refusal("run", f"{found.plan.id} was started on another machine.", "Cancel it there.")
    confirm(found)
    return remote.cancel(found) if on_a_cluster else driver.cancel(found)


def rerun(found: Record, output: str | None = None, *, detach: bool = False) -> Record:
    """A new run of the recorded plan, on the recorded code and data, whatever the recipe says today."""
    planned = replace(found.plan, id=plan.new_id(found.plan.recipe))
    home = found.plan.output.rpartition("/")[0] if planned.launcher in launchers.CLUSTERS else record.INDEX
    planned = planned.at(output or f"{home}/{planned.id}")
    refuse_errors(planning.durability(planned))
    if earlier := outputs.earlier(planned):
        raise refusal("--output", f"It holds the run {earlier.plan.id}.", "Name a new one.")
    if not (found.folder / plan.CODE).is_dir():
        return _rerun_from_recipe(found, planned, detach)
    _require_secrets(planned)

    def copy_inputs(current: Record) -> Record:
        skip = shutil.ignore_patterns("cache", "model", "stored-model", "__pycache__")
        shutil.copytree(found.folder / "inputs", planned.folder / "inputs", ignore=skip)
        return _link_model(replace(current, inputs=found.inputs))

    return _start(planned, copy_inputs, detach)


def _rerun_from_recipe(found: Record, planned: Plan, detach: bool) -> Record:
    """Only run.json was kept. It is enough where the recipe still has the recorded fingerprint."""
    job = selection.resolve_recorded(RecordedSelection(**found.plan.selection))
    today = None
    if job:
        today, _ = make_plan(
            job, planned.launcher, planned.output, planned.retries, planned.tags, {}, planned.site
        )
    changes = list(outputs.differences(found.plan, today)) if today else [f"{planned.recipe} is not here"]
    if job is None or today is None or changes:
        message = f"{short(found.folder)} has lost its inputs folder, and {'; '.join(changes)}."
        raise refusal("run", message, f"Restore that folder, or check out commit {planned.commit}.")
    return run(job, replace(today, id=planned.id), [], detach=detach)


def _link_model(run: Record) -> Record:
    return run if run.plan.launcher in launchers.CLUSTERS else staging.link_model(run)


def _require_secrets(planned: Plan, *, force: bool = False) -> None:
    if planned.launcher in launchers.CLUSTERS:
        on_cluster.confirm(planned, force=force)
    elif missing := [name for name in planned.secrets if not os.environ.get(name) and name != "HF_TOKEN"]:
        raise refusal(missing[0], "The run needs this secret, and it is not set.", "Export it.")


def _fetch(job: Job, static_warnings: list[Problem], *, rows: bool = True) -> staging.Inputs:
    fetched = staging.fetch(job, rows=rows)
    staging.report(job, static_warnings, fetched)
    return fetched


def _start(planned: Plan, stage: Callable[[Record], Record], detach: bool) -> Record:
    if planned.launcher in launchers.CLUSTERS:
        return remote.start(planned, stage, detach)
    with record.claim(planned.folder) as claim:
        current = outputs.restore(planned) or Record(plan=planned)
        if current.state == "succeeded":
            return current
        current = replace(current, plan=replace(planned, id=current.plan.id), state="running", cause=None)
        record.index(current)
        try:
            current = stage(current.save()).save()
        except KeyboardInterrupt:
            replace(current, state="cancelled").save()
            raise
        (planned.folder / outputs.CANCEL).unlink(missing_ok=True)
        if buckets.is_uri(planned.output):
            with buckets.connect(planned.output) as store:
                buckets.push(store, planned.folder, {})
        console.say(
            f"Starting {current.plan.id}. The trainer's output goes to {short(planned.folder / LOG)}."
        )
        return driver.detach(current, claim) if detach else driver.drive(current)
