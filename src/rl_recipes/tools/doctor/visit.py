"""Runs `rl_trainer.doctor` where the job's trainer would run: same launcher, environment and resources."""

import json
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_recipes import formats, launchers
from rl_recipes.base import console
from rl_recipes.base.problems import Refused, refuse_errors
from rl_recipes.checks import preflight
from rl_recipes.jobs.job import Job
from rl_recipes.launchers import cluster
from rl_recipes.launchers.cluster import planning
from rl_recipes.runner import cluster_jobs, launch, on_cluster, outputs, staging
from rl_recipes.runs import buckets, causes, plan, record, remote_output
from rl_recipes.runs.causes import Cause
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.record import Attempt, Record
from rl_recipes.tools.doctor import request, result
from rl_recipes.tools.doctor.result import Result
from rl_trainer import doctor, remote, supervise
from rl_trainer.doctor import Check, quick, skipped

_POLL_S = 1


def examine(
    job: Job, launcher: str, parent: str | None, site_flags: Mapping[str, Any], show: Callable[[Check], None]
) -> Result:
    """`parent` is where the job's own output would go. `show` gets each check as soon as it is known."""
    planned, started = _plan(job, launcher, parent, site_flags), time.monotonic()
    checks = []
    visit = _on_a_cluster if launcher in launchers.CLUSTERS else _on_this_machine
    kept = record.INDEX / planned.id
    try:
        with closing(visit(job, planned)) as arriving:
            for check in arriving:
                checks.append(check)
                show(check)
    finally:
        _keep_only_the_logs(planned.folder, kept)
    found = Result(
        checks=tuple(checks),
        id=planned.id,
        recipe=planned.recipe,
        target=planned.target,
        launcher=launcher,
        fingerprint=planned.fingerprint,
        conditions_hash=planned.conditions_hash,
        code_hash=planned.code_hash,
        commit=planned.commit,
        date=record.now()[:10],
        seconds=round(time.monotonic() - started),
    )
    kept.mkdir(parents=True, exist_ok=True)
    (kept / result.NAME).write_text(formats.to_json(found.to_json()), encoding="utf-8")
    return found


def _plan(job: Job, launcher: str, parent: str | None, site_flags: Mapping[str, Any]) -> Plan:
    """The job's own, with another command and a new folder. Nothing is downloaded, so it needs no token."""
    job = replace(job, model=replace(job.model, gated=False))
    planned, _ = launch.make_plan(job, launcher, parent, 0, {}, site_flags)
    name = plan.new_id("doctor")
    home = planned.output if parent else planned.output.rpartition("/")[0] or "."
    planned = replace(planned, id=name, command=["python", "-m", "rl_trainer.doctor"]).at(f"{home}/{name}")
    outputs.earlier(planned)  # It tries a write to a bucket.
    return planned


def _stage(job: Job, planned: Plan) -> None:
    folder, asked = planned.folder, request.of(job)
    asked["needs"] = planned.resources.get("needs", asked["needs"])  # A site may ask for less memory.
    staging.stage_code(job, folder)
    (folder / doctor.REQUEST).write_text(json.dumps(asked), encoding="utf-8")


def _on_this_machine(job: Job, planned: Plan) -> Generator[Check, None, None]:
    launcher, folder = launchers.load(planned.launcher), planned.folder
    problems = [*launcher.preflight(job), *preflight.short_of_room(launcher.downloads(job))]
    refuse_errors(problem for problem in problems if problem.key in ("platform", "disk"))
    # A machine without the job's devices is spared an environment of many gigabytes.
    if reason := quick.obstacle(of_hardware := list(quick.hardware(preflight.needs(job)))):
        yield from (*of_hardware, skipped("trainer", reason))
        return
    planned = launcher.prepare(job, planned)
    with record.claim(folder):
        _stage(job, planned)
        (folder / "inputs/small-model").mkdir()
        (folder / plan.MODEL).symlink_to(folder / "inputs/small-model")
        log, handle = _Log(folder), launcher.submit(planned)
        try:
            while (ended := launcher.status(handle)) is None:
                yield from log.news()
                time.sleep(_POLL_S)
        finally:
            launcher.cancel(handle)
    yield from log.news()
    if ended.code:
        yield _stopped(causes.explain(log.path, log.offset, ended))


def _on_a_cluster(job: Job, planned: Plan) -> Generator[Check, None, None]:
    launcher, site, name = (
        cluster.load(planned.launcher),
        cluster.site_of(planned),
        cluster.job_name(planned, 1),
    )
    refuse_errors(planning.unready(job, replace(planned, site=planned.site | {"allow_dirty": True})))
    on_cluster.confirm(planned)
    attempt = Attempt(launcher=planned.launcher, handle={"job": name, "site": planned.site}, log_offset=0)
    # A node would stop at the first of the quick checks that fails. The doctor makes and reports them all.
    run = Record(plan=on_cluster.without_node_checks(planned), attempts=(attempt,))
    log, said = _Log(planned.folder), ""
    with record.claim(planned.folder), remote_output.connect(planned) as store:
        try:
            _stage(job, planned)
            remote_output.put_inputs(store, remote_output.save(store, run), with_model=False)
            launcher.submit(planned, name)
            console.say(f"Submitted the doctor to {planned.launcher} as the job {name}.")
            while (seen := cluster_jobs.look(run)).is_live:
                if seen.state == "waiting" and said != (news := cluster_jobs.waiting(run, seen)):
                    console.say(said := news)
                remote_output.pull(store, run)
                yield from log.news()
                time.sleep(_POLL_S)
            remote_output.pull(store, run)
            yield from log.news()
            if (store.read(cluster_jobs.note(run, remote.REPORT)) or {}).get("exit_code") != 0:
                yield _stopped(cluster_jobs.ended(store, run, seen).cause)
        finally:
            with suppress(Refused):
                if launcher.status(site, name).is_live:
                    launcher.cancel(site, name)
            if buckets.is_uri(planned.output):
                with suppress(OSError):  # What cannot be deleted is a few megabytes.
                    store.fs.rm(store.root, recursive=True)


def _stopped(cause: Cause | None) -> Check:
    if cause is None:
        return Check("doctor", "failed", "Its job was stopped.", "Run it again.")
    return Check("doctor", "failed", f"It ended early. {cause.message}", cause.fix)


class _Log:
    """The checks that the trainer side has printed."""

    def __init__(self, folder: Path) -> None:
        self.path, self.offset = folder / supervise.LOG, 0
        """`offset` is the end of the last check that was read."""

    def news(self) -> Iterator[Check]:
        content, position = self.path.read_bytes() if self.path.exists() else b"", self.offset
        for line in content[position:].splitlines(keepends=True):
            position += len(line)
            if line.startswith(doctor.LOG_PREFIX.encode()) and line.endswith(b"\n"):
                self.offset = position
                yield Check(**json.loads(line[len(doctor.LOG_PREFIX) :]))


def _keep_only_the_logs(folder: Path, kept: Path) -> None:
    """`folder` is the doctor's own, with a name that was made for it."""
    if folder != kept.resolve():
        for log in folder.glob("*.log"):
            kept.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(log, kept / log.name)
        shutil.rmtree(folder, ignore_errors=True)
    for path in kept.glob("*"):
        if path.suffix != ".log":
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
