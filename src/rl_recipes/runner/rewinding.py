"""Takes a run back to a checkpoint, in its folder and wherever else it is stored."""

from dataclasses import replace
from pathlib import Path

from rl_recipes.base import console
from rl_recipes.base.problems import either, refusal
from rl_recipes.launchers import CLUSTERS
from rl_recipes.runner import cluster_jobs, outputs
from rl_recipes.runs import buckets, record, remote_output
from rl_recipes.runs.record import Record
from rl_trainer.durable import step_of


def before_attempt(current: Record) -> str | None:
    """On this machine: go back to the newest sound checkpoint and return it. Say what was passed over."""
    plan, checkpoint_folder = current.plan, current.checkpoint_folder
    if not buckets.is_uri(plan.output):
        notes = checkpoint_folder.rewind()
    else:
        with buckets.connect(plan.output) as store:
            if (stored := store.newest_sound()) and stored > _step(checkpoint_folder.latest()):
                store.download(plan.folder, stored)
            notes = checkpoint_folder.rewind() + store.set_aside_after(_step(checkpoint_folder.latest()))
    for note in notes:
        console.say(note)
    return current.latest_checkpoint()


def to_step(found: Record, step: int) -> Record:
    """Set the later checkpoints aside, and leave the run open for an attempt that goes on from `step`."""
    if cluster_jobs.is_live(found):
        raise refusal("--step", f"{found.plan.id} is still running.", "Cancel it first.")
    plan = found.plan.at(found.plan.output)
    is_stored = buckets.is_uri(plan.output) or plan.launcher in CLUSTERS
    with record.claim(plan.folder), remote_output.connect(plan) as store:
        current = outputs.restore(plan, checkpoint=False) or found
        here = (
            {}
            if plan.launcher in CLUSTERS
            else {each.step: each.reason for each in current.checkpoint_folder.survey()}
        )
        stored = {each: store.damage(each) or "" for each in store.complete_steps()} if is_stored else {}
        usable = sorted({each for faults in (here, stored) for each, why in faults.items() if not why})
        if step not in usable:
            message = f"The checkpoint of step {step} {(here | stored).get(step, 'does not exist')}."
            raise refusal("--step", message, f"Use {either(usable)}." if usable else "There is no other.")
        notes = current.checkpoint_folder.set_aside_after(step) if here else []
        for note in [*notes, *(store.set_aside_after(step) if is_stored else ())]:
            console.say(note)
        attempts = tuple(replace(each, ended=each.ended or record.now()) for each in current.attempts)
        return remote_output.save(store, replace(current, state="cancelled", cause=None, attempts=attempts))


def _step(checkpoint: Path | None) -> int:
    return step_of(checkpoint) if checkpoint else 0
