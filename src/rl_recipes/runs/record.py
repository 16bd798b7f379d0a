"""`run.json`: the plan of a run, and what became of each attempt at it."""

import fcntl
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

from rl_recipes import formats
from rl_recipes.base.documents import expanded, short
from rl_recipes.base.problems import Refused, choose_from, refusal
from rl_recipes.launchers import CLUSTERS, Handle
from rl_recipes.runs import buckets
from rl_recipes.runs.causes import Cause
from rl_recipes.runs.plan import Plan
from rl_trainer.checkpoints import CheckpointFolder
from rl_trainer.metrics import write_atomically

NAME = buckets.RECORD
LOCK = ".lock"
INDEX = Path("runs")
"""Holds each run started from the working folder, or a link to it."""

State = Literal["running", "succeeded", "failed", "cancelled", "interrupted"]
"""`interrupted` is never stored: it is what `running` means once the runner is gone."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    started: str = field(default_factory=now)
    launcher: str
    handle: Handle
    log_offset: int
    """Where this attempt's part of train.log begins, in bytes."""
    resumed_from: str | None = None
    ended: str | None = None
    exit_code: int | None = None
    peak_host_memory_gib: float | None = None
    cause: Cause | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    plan: Plan
    state: State = "running"
    created: str = field(default_factory=now)
    attempts: tuple[Attempt, ...] = ()
    cause: Cause | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the plan's names turned out to be: the model's commit, and the rows' count and hash."""
    checkpoint: str | None = None
    """The newest complete one when the last attempt ended, relative to the run's folder."""

    @property
    def folder(self) -> Path:
        return self.plan.folder

    @property
    def checkpoint_folder(self) -> CheckpointFolder:
        return CheckpointFolder.of(self.plan.framework, self.folder)

    def latest_checkpoint(self) -> str | None:
        """The one in the run's folder that it would go on from, relative to that folder."""
        latest = self.checkpoint_folder.latest()
        return latest.relative_to(self.folder).as_posix() if latest else None

    def to_json(self) -> dict[str, Any]:
        tree = {**asdict(self), "plan": self.plan.to_json()}
        return {"format_version": formats.FORMAT_VERSION, "id": self.plan.id, **tree}

    def save(self) -> "Record":
        write_atomically(self.folder / NAME, formats.to_json(self.to_json()))
        return self


def load(folder: Path) -> Record:
    fix = "Restore the file, or use another folder."
    tree = formats.read_json(folder / NAME, fix)
    try:
        # The folder may have been moved, or fetched from a bucket, since the record was written.
        plan, here = Plan.from_json(tree["plan"]), folder.resolve()
        if buckets.is_uri(plan.output):
            is_output = here.name == buckets.local_folder(plan.output).name
        else:  # A cluster's nodes know it only by the path as it was written.
            is_output = Path(plan.output).resolve() == here
        return Record(
            plan=replace(plan, folder=here, output=plan.output if is_output else str(here)),
            state=tree["state"],
            created=tree["created"],
            attempts=tuple(Attempt(**each | {"cause": _cause(each["cause"])}) for each in tree["attempts"]),
            cause=_cause(tree["cause"]),
            inputs=tree["inputs"],
            checkpoint=tree["checkpoint"],
        )
    except (KeyError, TypeError) as error:
        raise refusal(short(folder / NAME), f"This is not a run record: {error!r}.", fix) from None


def _cause(tree: dict[str, Any] | None) -> Cause | None:
    return Cause(**tree) if tree else None


def find(run: str, *, checkpoint: bool = False) -> Record:
    """By id, folder or URI, with its true state. `checkpoint` fetches a bucket's checkpoint too."""
    run = run.removeprefix("file://")
    if buckets.is_uri(run):
        return _find_in_bucket(buckets.normal(run), checkpoint)
    by_id = (folder for folder, each in _indexed() if each == run)
    for folder in chain((expanded(run), INDEX / run), by_id):
        if (folder / NAME).is_file():
            plan = load(folder).plan
            # Any machine may have gone on with a cluster's run, so its bucket knows better than this copy.
            is_copy = plan.launcher in CLUSTERS and buckets.is_uri(plan.output)
            return _find_in_bucket(plan.output, checkpoint) if is_copy else _as_it_is(folder)
    ids = {each for _, each in _indexed()}
    fix = choose_from(run, sorted(ids)[-5:]) if ids else "Name a run's id, its folder or its URI."
    raise refusal("run", f"{run} is not a run in ./{INDEX}, or a folder with a {NAME}.", fix)


def _indexed() -> Iterator[tuple[Path, str]]:
    """The folder and the id of each run in the index. `--output runs/a` gives a folder another name."""
    for path in sorted(INDEX.glob(f"*/{NAME}")):
        with suppress(Refused):
            yield path.parent, load(path.parent).plan.id


def _as_it_is(folder: Path) -> Record:
    # In this order, a runner that finishes between the two reads is not taken for a dead one.
    claimed, found = is_claimed(folder), load(folder)
    if found.plan.launcher in CLUSTERS:
        return _observed(found)
    return replace(found, state="interrupted") if found.state == "running" and not claimed else found


def _find_in_bucket(uri: str, checkpoint: bool) -> Record:
    with buckets.connect(uri) as store:
        if (stored := buckets.stored_record(store)) is None:
            raise refusal("run", f"{uri} holds no {NAME}.", "Name the --output of a run.")
        if buckets.is_current(buckets.local_folder(uri), stored):
            return _as_it_is(buckets.local_folder(uri))
        followed = buckets.local_folder(uri, "cluster")
        # Unless a runner is at work in it, that copy may not know that another has closed the record.
        is_fresh = is_claimed(followed) or (
            (followed / NAME).exists() and (followed / NAME).read_bytes() == stored
        )
        if not checkpoint and is_fresh and buckets.is_current(followed, stored):
            return _as_it_is(followed)
        mirror = buckets.local_folder(uri, "mirror")
        buckets.pull(store, mirror, stored, checkpoint=checkpoint)
    found = load(mirror)
    return _observed(found) if found.plan.launcher in CLUSTERS else found


def _observed(found: Record) -> Record:
    """A cluster's job outlives its runner, so only the cluster knows whether it has ended."""
    from rl_recipes.runner import cluster_jobs

    return cluster_jobs.observe(found)


def index(record: Record) -> None:
    """Make a run that is kept elsewhere known by its id."""
    if record.folder.parent != INDEX.resolve():
        with suppress(OSError):
            INDEX.mkdir(exist_ok=True)
            (INDEX / record.plan.id).symlink_to(record.folder)


@contextmanager
def claim(folder: Path) -> Iterator[IO[str]]:
    """Hold the folder for one runner. The kernel lets go of it however that runner ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("a")
    except OSError as error:
        message = f"{short(folder)} cannot be written: {error.strerror}."
        raise refusal("--output", message, "Name a folder that you can write to.") from None
    with lock:
        if not _lock(lock, fcntl.LOCK_EX):
            time.sleep(0.5)  # `is_claimed` holds it for an instant.
            if not _lock(lock, fcntl.LOCK_EX):
                fix = "Wait for it, stop it with `recipe cancel`, or name another folder."
                raise refusal("--output", f"A run is going on in {short(folder)}.", fix)
        yield lock


def is_claimed(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / LOCK).open() as lock:
        return not _lock(lock, fcntl.LOCK_SH)
    return False


def _lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
