"""Finds a run's record by id, folder or URI. It reads files and buckets, and asks no cluster."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rl_recipes.base.documents import expanded
from rl_recipes.base.problems import Refused, choose_from, refusal
from rl_recipes.runs import buckets, record
from rl_recipes.runs.record import INDEX, NAME, Record


def add(run: Record) -> None:
    """Make a run that is kept elsewhere known by its id."""
    if run.folder.parent != INDEX.resolve():
        with suppress(OSError):
            INDEX.mkdir(exist_ok=True)
            (INDEX / run.plan.id).symlink_to(run.folder)


def find(reference: str, *, checkpoint: bool = False) -> Record:
    """Return the run's record. With `checkpoint`, a bucket's newest checkpoint is fetched too."""
    reference = reference.removeprefix("file://")
    if buckets.is_uri(reference):
        return _find_in_bucket(buckets.normal(reference), checkpoint)
    by_id = (folder for folder, run_id in _indexed() if run_id == reference)
    for folder in chain((expanded(reference), INDEX / reference), by_id):
        if (folder / NAME).is_file():
            plan = record.load(folder).plan
            # Any machine may have gone on with a cluster's run, so its bucket knows better than this copy.
            is_copy = plan.is_remote and buckets.is_uri(plan.output)
            return _find_in_bucket(plan.output, checkpoint) if is_copy else _read_folder(folder)
    ids = {run_id for _, run_id in _indexed()}
    fix = choose_from(reference, sorted(ids)[-5:]) if ids else "Name a run's id, its folder or its URI."
    raise refusal("run", f"{reference} is not a run in ./{INDEX}, or a folder with a {NAME}.", fix)


def _indexed() -> Iterator[tuple[Path, str]]:
    """Yield the folder and the id of each run in the index. They differ after `--output runs/NAME`."""
    for path in sorted(INDEX.glob(f"*/{NAME}")):
        with suppress(Refused):
            yield path.parent, record.load(path.parent).plan.id


def _read_folder(folder: Path) -> Record:
    """Load the record, as `interrupted` if nothing is left that could finish the run."""
    # In this order, a runner that finishes between the two reads is not taken for a dead one.
    is_claimed, run = record.is_claimed(folder), record.load(folder)
    is_abandoned = run.state == "running" and not is_claimed and not run.is_on_cluster
    return replace(run, state="interrupted") if is_abandoned else run


def _find_in_bucket(uri: str, checkpoint: bool) -> Record:
    with buckets.connect(uri) as store:
        if (stored := buckets.stored_record(store)) is None:
            raise refusal("run", f"{uri} holds no {NAME}.", "Name the --output of a run.")
        if buckets.is_current(buckets.local_folder(uri), stored):
            return _read_folder(buckets.local_folder(uri))
        followed = buckets.local_folder(uri, "cluster")
        # Unless a runner is at work in it, that copy may not know that another has closed the record.
        is_fresh = record.is_claimed(followed) or (
            (followed / NAME).exists() and (followed / NAME).read_bytes() == stored
        )
        if not checkpoint and is_fresh and buckets.is_current(followed, stored):
            return _read_folder(followed)
        mirror = buckets.local_folder(uri, "mirror")
        buckets.pull(store, mirror, stored, checkpoint=checkpoint)
    # A run that trains beside its runner may be going on at another machine.
    return _read_folder(mirror) if (run := record.load(mirror)).plan.is_remote else run
