"""The ways to start a run: from a job, from where it stopped, or afresh from its record."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace

from rl_recipes import check, console, frameworks, launchers, plan, preflight, selection
from rl_recipes.documents import short
from rl_recipes.job import Job
from rl_recipes.memory import verdict
from rl_recipes.plan import Plan
from rl_recipes.problems import Problem, refusal, refuse_errors
from rl_recipes.runs import buckets, driver, inputs, outputs, record
from rl_recipes.runs.record import Record
from rl_trainer.supervise import LOG


def prepare(job: Job, launcher_name: str = "local") -> None:
    """Fetch and build all that a run needs. This may be a login node, so its hardware only draws warnings."""
    launcher = launchers.load(launcher_name)
    warnings = refuse_errors(verdict.overruled(check.check(job)))
    hardware = [replace(problem, severity="warning") for problem in launcher.preflight(job)]
    room = preflight.disk(job, launcher.downloads(job), None)
    console.report(refuse_errors([*preflight.credentials(job), *room, *hardware]))
    _fetch(job, warnings)
    launcher.prepare(job, plan.make(job, launcher_name))


def run(
    job: Job, planned: Plan, warnings: list[Problem], *, force: bool = False, detach: bool = False
) -> Record:
    """Train a checked job, or go on with it if it was begun. `force` overrules the machine's checks."""
    launcher = launchers.load(planned.launcher)
    if (earlier := outputs.earlier(planned)) and earlier.state == "succeeded":
        return earlier
    if earlier and not job.model.folder:
        # A model that the recipe leaves unpinned may have moved on since the run began.
        revision = earlier.inputs.get("model_revision") or job.model.revision
        job = replace(job, model=replace(job.model, revision=revision))
    machine = [*launcher.preflight(job), *preflight.disk(job, launcher.downloads(job), planned.folder)]
    machine = [replace(problem, severity="warning") if force else problem for problem in machine]
    console.report(refuse_errors([*preflight.credentials(job), *machine]))
    fetched = _fetch(job, warnings)
    planned = launcher.prepare(job, planned)
    return _start(
        planned, lambda current: replace(current, inputs=inputs.stage(job, fetched, planned.folder)), detach
    )


def resume(found: Record, *, force: bool = False, detach: bool = False) -> Record:
    """Go on with a run, provided that its recipe, if that is still there, has not changed."""
    before = found.plan
    if found.state == "succeeded":
        return found
    if job := selection.again(before.selection):
        planned = plan.make(job, before.launcher, before.output, before.retries)
        return run(job, planned, [], force=force, detach=detach)
    console.say(f"{before.recipe} is not here, so the run goes on from its own copy of its code and data.")
    _require_secrets(before)
    return _start(before.at(before.output), inputs.link_model, detach)


def rerun(found: Record, output: str | None = None, *, detach: bool = False) -> Record:
    """A new run of the recorded plan, on the recorded code and data, whatever the recipe says today."""
    planned = replace(found.plan, id=plan.new_id(found.plan.recipe))
    planned = planned.at(output or record.INDEX / planned.id)
    if earlier := outputs.earlier(planned):
        raise refusal("--output", f"It holds the run {earlier.plan.id}.", "Name a new one.")
    if not (found.folder / plan.CODE).is_dir():
        return _rerun_from_recipe(found, planned, detach)
    _require_secrets(planned)

    def copy_inputs(current: Record) -> Record:
        skip = shutil.ignore_patterns("cache", "model", "__pycache__")
        shutil.copytree(found.folder / "inputs", planned.folder / "inputs", ignore=skip)
        return inputs.link_model(replace(current, inputs=found.inputs))

    return _start(planned, copy_inputs, detach)


def _rerun_from_recipe(found: Record, planned: Plan, detach: bool) -> Record:
    """Only run.json was kept. It is enough where the recipe still has the recorded fingerprint."""
    job = selection.again(found.plan.selection)
    today = plan.make(job, planned.launcher, planned.output, planned.retries) if job else None
    changes = list(outputs.differences(found.plan, today)) if today else [f"{planned.recipe} is not here"]
    if job is None or today is None or changes:
        message = f"{short(found.folder)} has lost its inputs folder, and {'; '.join(changes)}."
        raise refusal("run", message, f"Restore that folder, or check out commit {planned.commit}.")
    return run(job, replace(today, id=planned.id), [], detach=detach)


def _require_secrets(planned: Plan) -> None:
    if missing := [name for name in planned.secrets if not os.environ.get(name) and name != "HF_TOKEN"]:
        raise refusal(missing[0], "The run needs this secret, and it is not set.", "Export it.")


def _fetch(job: Job, static_warnings: list[Problem]) -> inputs.Inputs:
    fetched = inputs.fetch(job)
    # What was said of the data before the download gives way to what the real rows show.
    limits = frameworks.load(job.framework).data_limits(job)
    superseded = ("data", limits.prompt_key) if limits else ()
    console.report([*(each for each in static_warnings if each.key not in superseded), *fetched.warnings])
    return fetched


def _start(planned: Plan, stage: Callable[[Record], Record], detach: bool) -> Record:
    with record.claim(planned.folder) as claim:
        current = outputs.restore(planned) or Record(plan=planned)
        if current.state == "succeeded":
            return current
        current = replace(current, plan=replace(planned, id=current.plan.id), state="running", cause=None)
        current = stage(current.save()).save()
        record.index(current)
        (planned.folder / driver.CANCEL).unlink(missing_ok=True)
        if buckets.is_uri(planned.output):
            with buckets.connect(planned.output) as store:
                buckets.push(store, planned.folder, {})
        console.say(
            f"Starting {current.plan.id}. The trainer's output goes to {short(planned.folder / LOG)}."
        )
        return driver.detach(current, claim) if detach else driver.drive(current)
