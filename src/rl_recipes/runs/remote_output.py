"""The runner's side of a cluster run's output: it puts the inputs there, and reads what the nodes write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rl_recipes import formats
from rl_recipes.base import console
from rl_recipes.base.problems import refusal
from rl_recipes.inputs import hub
from rl_recipes.runs import buckets
from rl_recipes.runs.plan import MODEL, Plan
from rl_recipes.runs.record import ClusterJob, Record
from rl_trainer import remote
from rl_trainer.durable import Store, retried, step_of

DIFF = "uncommitted.diff"
"""Holds what --allow-dirty let a run add to its commit."""
_STORED_MODEL = "inputs/stored-model"


@contextmanager
def connect(plan: Plan) -> Iterator[Store]:
    if buckets.is_uri(plan.output):
        with buckets.connect(plan.output) as store:
            yield store
    else:
        from rl_trainer.remote import files

        yield files.connect(plan.output)


def put_inputs(store: Store, run: Record) -> None:
    """Upload the staged folder, and the list by which the nodes fetch it. The doctor's has no model."""
    folder = run.folder
    paths = (path for path in sorted((folder / "inputs").rglob("*")) if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in paths if "__pycache__" not in path.parts]
    names = [
        name for name in names if not name.startswith((f"{MODEL}/", f"{_STORED_MODEL}/", "inputs/cache/"))
    ]
    for name in [*names, *([DIFF] if (folder / DIFF).exists() else [])]:
        retried(partial(store.fs.put_file, str(folder / name), f"{store.root}/{name}"))
    model = _model(store, run) if run.inputs else {"stored": _STORED_MODEL, "files": []}
    store.write(remote.INPUTS, {"format_version": formats.FORMAT_VERSION, "files": names, "model": model})


def _model(store: Store, run: Record) -> dict[str, Any]:
    """Say where the nodes get the model: from the hub, from a mounted folder, or from a copy made here."""
    name = run.plan.model
    if not name.startswith("/"):
        return {
            "id": name.partition("@")[0],
            "revision": run.model_revision,
            "patterns": hub.MODEL_FILES,
        }
    if run.plan.site.mount_of(name):
        return {"path": name}
    if "files" in (stored := (store.read(remote.INPUTS) or {}).get("model", {})):
        return dict(stored)  # The fingerprint has shown that it is the same.
    if not (paths := sorted(path for path in Path(name).glob("[!.]*") if path.is_file())):
        raise refusal("model", f"{name} is gone.", "Restore that folder.")
    console.say(
        f"Copying the model, {sum(path.stat().st_size for path in paths) / 2**30:.1f} GiB, to the output."
    )
    for path in paths:
        retried(partial(store.fs.put_file, str(path), f"{store.root}/{_STORED_MODEL}/{path.name}"))
    return {"stored": _STORED_MODEL, "files": [path.name for path in paths]}


def adopt_local_checkpoint(store: Store, run: Record) -> None:
    """Mark the checkpoint of a run that began on this machine, in a shared folder, as uploaded."""
    if not run.attempts or isinstance(run.attempts[-1].handle, ClusterJob) or buckets.is_uri(run.plan.output):
        return
    if latest := run.latest_checkpoint():
        store.upload(run.folder, latest, step_of(Path(latest)), attempt="local")


def save(store: Store, run: Record, *others: str) -> Record:
    """Save the record, and upload it after the other named files if the output is a bucket."""
    run.save()
    for name in (*others, remote.RECORD) if buckets.is_uri(run.plan.output) else ():
        with suppress(FileNotFoundError):
            retried(partial(store.fs.pipe_file, f"{store.root}/{name}", (run.folder / name).read_bytes()))
    return run


def pull(store: Store, run: Record) -> None:
    """Bring the local copy's logs and series up to date. Several commands may do so at once."""
    if not buckets.is_uri(run.plan.output):
        return
    for entry in store.fs.ls(store.root, detail=True):
        target = run.folder / entry["name"].rpartition("/")[2]
        if entry["type"] != "file" or target.suffix not in (".log", ".jsonl"):
            continue
        changed: datetime = entry.get("LastModified") or entry["mtime"]
        size, stamp = (target.stat().st_size, int(target.stat().st_mtime)) if target.exists() else (-1, 0)
        if (size, stamp) == (entry["size"], int(changed.timestamp())):
            continue
        # The trainer's log only grows, so only its end is fetched.
        start = size if target.name == "train.log" and 0 < size < entry["size"] else 0
        content = store.fs.cat_file(entry["name"], start=start or None)
        with os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            file.write(content)
            file.truncate()
        os.utime(target, (changed.timestamp(),) * 2)  # By this, `recipe status` tells a stalled run.
