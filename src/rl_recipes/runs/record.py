"""`run.json`: the plan of a run, and what became of each attempt at it."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from rl_recipes import formats
from rl_recipes.documents import short
from rl_recipes.launchers import Handle
from rl_recipes.plan import Plan
from rl_recipes.problems import refusal
from rl_recipes.runs.causes import Cause
from rl_trainer.metrics import METRICS, VALIDATION, write_atomically
from rl_trainer.supervise import LOG

NAME = "run.json"
_OUTPUTS = (METRICS, VALIDATION, LOG, "checkpoints", "inputs")

State = Literal["running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    started: str
    handle: Handle
    log_offset: int
    """Where this attempt's part of train.log begins, in bytes."""
    ended: str | None = None
    exit_code: int | None = None
    peak_host_memory_gib: float | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    plan: Plan
    state: State = "running"
    attempts: tuple[Attempt, ...] = ()
    cause: Cause | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the plan's names turned out to be: the model's commit, and the rows' count and hash."""
    checkpoint: str | None = None
    """The newest complete one, relative to the run's folder."""

    @property
    def folder(self) -> Path:
        return Path(self.plan.output)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": formats.FORMAT_VERSION, "id": self.plan.id, **asdict(self)}

    def save(self) -> "Record":
        write_atomically(self.folder / NAME, formats.to_json(self.to_json()))
        return self


def load(folder: Path) -> Record:
    fix = "Restore the file, or use another folder."
    tree = formats.read_json(folder / NAME, fix)
    try:
        return Record(
            # The folder may have been moved since.
            plan=replace(Plan.from_json(tree["plan"]), output=str(folder.absolute())),
            state=tree["state"],
            attempts=tuple(Attempt(**attempt) for attempt in tree["attempts"]),
            cause=Cause(**tree["cause"]) if tree["cause"] else None,
            inputs=tree["inputs"],
            checkpoint=tree["checkpoint"],
        )
    except (KeyError, TypeError) as error:
        raise refusal(short(folder / NAME), f"This is not a run record: {error!r}.", fix) from None


def earlier(plan: Plan) -> Record | None:
    """The same run, if the plan's folder holds it. A folder with another's files is refused."""
    folder, fix = Path(plan.output), "Name another folder with --output."
    if not (folder / NAME).exists():
        if found := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise refusal("--output", f"{short(folder)} holds {found[0]}, which a run would overwrite.", fix)
        return None
    record = load(folder)
    before = record.plan.fingerprint_parts
    if changed := [part for part, value in plan.fingerprint_parts.items() if before.get(part) != value]:
        message = f"{short(folder)} holds the run {record.plan.id}, which differs in: {', '.join(changed)}."
        raise refusal("--output", message, fix)
    return record


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder for one runner. The kernel lets go of it however that runner ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        message = f"{short(folder)} cannot be written: {error.strerror}."
        raise refusal("--output", message, "Name a folder that you can write to.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "Wait for it, or name another folder."
            raise refusal("--output", f"A run is going on in {short(folder)}.", fix) from None
        yield


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
