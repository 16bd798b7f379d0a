"""What a run's destination already holds: nothing, the same run, or something not to be overwritten."""

import fnmatch
from collections.abc import Collection, Iterator
from pathlib import Path

from rl_recipes.base import leaks
from rl_recipes.base.documents import short
from rl_recipes.base.problems import refusal, show
from rl_recipes.base.settings import flatten
from rl_recipes.runs import buckets, record
from rl_recipes.runs.plan import Plan
from rl_recipes.runs.record import Record
from rl_trainer import durable, metrics, remote, supervise

CANCEL = ".cancel"
"""A file in the run's folder that asks its runner to stop."""
RUNNER_LOG = "runner.log"

# Every name that a runner, a trainer or a cluster's node writes or removes in a run's folder.
_WRITTEN = (
    *(
        *metrics.SERIES,
        supervise.LOG,
        supervise.REPORT,
        supervise.RESERVE.name,
        RUNNER_LOG,
        CANCEL,
        "report.html",
    ),
    *("checkpoints", "inputs", "hydra", ".uploading", "uploads", "jobs", durable.SET_ASIDE),
    *(remote.INPUTS, remote.HEAD, "uncommitted.diff", "node-*.log"),
)
_OTHER_OUTPUT = "Undo the change to go on with that run, or name another --output for a new one."


def earlier(plan: Plan) -> Record | None:
    """The same run, if the plan's output holds it. This only looks."""
    if buckets.is_uri(plan.output):
        with buckets.connect(plan.output) as store:
            buckets.test_write(store)
            names: Collection[str] = buckets.names(store)
    else:
        names = [path.name for path in plan.folder.glob("*")]
    where = plan.output if buckets.is_uri(plan.output) else short(plan.folder)
    if record.NAME not in names:
        if found := [name for pattern in _WRITTEN for name in fnmatch.filter(names, pattern)]:
            message = f"{where} holds {found[0]}, which a run would overwrite."
            raise refusal("--output", message, "Name another --output.")
        return None
    before = record.find(plan.output)
    if changes := list(differences(before.plan, plan)):
        message = f"{where} holds the run {before.plan.id}, and this one differs: {'; '.join(changes)}."
        raise refusal("fingerprint", message, _OTHER_OUTPUT)
    return before


def restore(plan: Plan, *, checkpoint: bool = True) -> Record | None:
    """With the folder claimed: bring it up to date with the bucket, if there is one, and read its record."""
    if buckets.is_uri(plan.output):
        with buckets.connect(plan.output) as store:
            if (stored := buckets.stored_record(store)) is None:
                _set_aside(plan.folder)
            elif not buckets.is_current(plan.folder, stored):
                buckets.pull(store, plan.folder, stored, checkpoint=checkpoint, inputs=True)
    if not (plan.folder / record.NAME).exists():
        return None
    earlier(plan)  # Another runner may have come and gone while this one was preparing.
    return record.load(plan.folder)


def _set_aside(folder: Path) -> None:
    """The bucket's run was deleted, or never got there. Its local copy may be the only one."""
    if (folder / record.NAME).exists():
        aside = folder.with_name(record.load(folder).plan.id)
        aside.mkdir(exist_ok=True)
        for path in folder.glob("[!.]*"):
            path.rename(aside / path.name)


def differences(before: Plan, after: Plan) -> Iterator[str]:
    """What sets two plans' fingerprints apart, in words."""
    for part, value in after.fingerprint_parts.items():
        if before.fingerprint_parts.get(part) == value:
            continue
        if part == "hardware":
            was, now = (f"{plan.nodes} × {plan.hardware}" for plan in (before, after))
            yield f"the hardware was {was} and is {now} (a checkpoint is sharded for one world size)"
        elif part == "settings":
            old, new = dict(flatten(before.hparams)), dict(flatten(after.hparams))
            keys = [key for key in old | new if old.get(key) != new.get(key)]
            values = {key: [show(leaks.shown(key, each.get(key))) for each in (old, new)] for key in keys}
            changed = [f"{key} was {was} and is {now}" for key, (was, now) in values.items()]
            yield from changed[:3] or ["the settings changed"]
        else:
            yield f"the {part} changed"
