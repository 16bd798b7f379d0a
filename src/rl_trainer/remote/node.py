"""One node of a cluster job: stages the run on its own disk, trains under the supervisor, and uploads.

The runner or the engine may start it again at any time, and it goes on from the newest complete checkpoint.
"""

import argparse
import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from rl_trainer import masking, metrics, remote, supervise
from rl_trainer.checkpoints import CheckpointFolder
from rl_trainer.durable import Store
from rl_trainer.remote import files, staging
from rl_trainer.remote.uploads import Checkpoints, Results

_LOCK = ".node-lock"
_POLL_S = 0.2
_NOTES_EVERY_S = 1
_REPORT_EVERY_S = 15
_JOIN_S = 3600
"""For the slowest node to fetch the model."""
_LAST_UPLOAD_S = 3 * 3600
_LAST_UPLOAD_AFTER_FAILURE_S = 120
_OUTAGE_S = 1800
"""How long a finished trainer's results wait for an output that cannot be reached."""
_BRING_UP_TO_DATE = "Check the output and the nodes' credentials for it, and resume."


@dataclass
class Node:
    store: Store
    job: str
    index: int
    address: str
    parent: int | None
    plan: dict[str, Any] = field(default_factory=dict)
    start: str = field(default_factory=lambda: secrets.token_hex(4))
    signalled: threading.Event = field(default_factory=threading.Event)

    @property
    def must_stop(self) -> bool:
        return self.signalled.is_set() or self.parent not in (None, os.getppid())

    def read(self, name: str) -> Any:
        return self.store.read(remote.job_file(self.job, name))

    def write(self, name: str, value: Any) -> None:
        self.store.write(remote.job_file(self.job, name), value)


def run(output: str, job: str, index: int = 0, address: str = "127.0.0.1", parent: int | None = None) -> int:
    """Returns the exit status for the engine."""
    node = Node(files.connect(output), job, index, address, parent)
    if (record := node.store.read(remote.RECORD)) is None:
        sys.exit(
            f"Node {index} finds no {remote.RECORD} in {output}. Every node must see that folder or bucket."
        )
    node.plan = record["plan"]
    try:
        with _own_folder(job) as folder:
            return _train(node, folder)
    except Exception as error:
        fix = error.fix if isinstance(error, staging.Unfit) else _BRING_UP_TO_DATE
        reason = str(error) if isinstance(error, staging.Unfit) else f"{type(error).__name__}: {error}"
        message = masking.masked(f"Node {index}: {reason}", node.plan["secrets"])
        print(message, fix, sep="\n", file=sys.stderr, flush=True)
        kind = "checkpoint-write" if isinstance(error, _NotUploaded) else "other"
        if not node.must_stop:  # Or it would hide the reason of the node that gave up first.
            node.write(remote.FAILURE, {"kind": kind, "message": message, "fix": fix})
        return 1


class _NotUploaded(Exception):
    pass


@contextmanager
def _own_folder(job: str) -> Iterator[Path]:
    """At one path on every node, since verl hands its workers the absolute path of a checkpoint."""
    scratch = Path(os.environ.get(remote.SCRATCH) or "/tmp/rl-recipes")
    scratch.mkdir(parents=True, exist_ok=True)
    for path in scratch.glob(f"*{_LOCK}"):  # A node program that was killed has left its checkpoints.
        with suppress(OSError), path.open() as left:
            if _try_lock(left):
                shutil.rmtree(path.with_suffix(""))
                path.unlink()
    with (scratch / f"{job}{_LOCK}").open("w") as lock:
        # The supervisor of an earlier start may still be stopping its trainer.
        if not _until(lambda: _try_lock(lock), 3 * supervise.GRACE_S):
            raise staging.Unfit(
                f"Another node uses {scratch}.", "Set `scratch` to a folder on each node's own disk."
            )
        shutil.rmtree(scratch / job, ignore_errors=True)
        (scratch / job).mkdir()
        try:
            yield scratch / job
        finally:
            shutil.rmtree(scratch / job, ignore_errors=True)
            (scratch / f"{job}{_LOCK}").unlink(missing_ok=True)


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _train(node: Node, folder: Path) -> int:
    is_first, nodes = node.index == 0, node.plan["nodes"]
    if is_first:
        node.write(remote.REPORT, asdict(supervise.Report()))
    step = staging.stage(node.store, node.plan, folder, with_log=is_first)
    results = Results(node.store, folder)
    if not is_first:
        results.take_as_sent(metrics.SERIES)
    log_name = supervise.LOG if is_first else f"node-{node.index}.log"

    def send(*, now: bool = True) -> None:
        for name in metrics.SERIES:
            results.send(name, now=now)
        results.send(supervise.LOG, log_name, now=now)

    send()
    command = _command(node)
    checkpoints = Checkpoints(
        store=node.store,
        checkpoint_folder=CheckpointFolder.of(node.plan["framework"], folder),
        job=node.job,
        start=node.start,
        node=node.index,
        nodes=nodes,
        send_series=send,
        uploaded=step,
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: node.signalled.set())
    with _uploading(checkpoints):
        code = _supervise(node, folder, command, lambda: send(now=False))
        if is_first and nodes > 1:
            _patiently(node, code, lambda: node.write(remote.ENDED, {"start": node.start, "code": code}))
        _patiently(node, code, send)
    _upload_the_rest(node, checkpoints, code)
    if not is_first:
        return 0 if node.read(remote.ENDED) == {"start": node.start, "code": code} else 1
    report = asdict(replace(supervise.read_report(folder), exit_code=code))
    _patiently(node, code, lambda: node.write(remote.REPORT, report))
    return code if code >= 0 else 128 - code


def _command(node: Node) -> list[str]:
    """With several nodes, the framework's `nodes` module ties them together around the plan's command."""
    if node.plan["nodes"] == 1:
        return list(node.plan["command"])
    module = ["python", "-m", f"rl_trainer.{node.plan['framework']}.nodes", f"--address={node.address}"]
    if node.index == 0:
        return [*module, f"--nodes={node.plan['nodes']}", f"--wait={_JOIN_S}", "--", *node.plan["command"]]
    # The note may be from an earlier start, whose head no longer listens.
    head = _until(lambda: node.must_stop or _if_listening(node.read(remote.HEAD)), _JOIN_S)
    if not isinstance(head, dict):
        raise staging.Unfit("It could not reach node 0.", "Let the job's nodes reach each other on any port.")
    node.start = head["start"]
    return [*module, f"--join={head['address']}"]


def _if_listening(head: Any) -> Any:
    host, _, port = head["address"].rpartition(":") if head else ("", "", "")
    with suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), timeout=5):
        return head
    return None


def _supervise(node: Node, folder: Path, command: list[str], send: Callable[[], None]) -> int:
    """The trainer's exit code, wherever that ran. The log is printed too, for the engine's own tools."""
    (folder / supervise.LOG).touch()
    with (folder / supervise.LOG).open("rb") as log:
        log.seek(0, os.SEEK_END)
        # In a session of its own, it outlives an engine's SIGKILL to this group, and then stops the trainer.
        child = subprocess.Popen(
            [sys.executable, *supervise.arguments(command, node.plan["secrets"], parent=os.getpid())],
            cwd=folder,
            env=_environment(node.plan, folder),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            ended = _attend(node, folder, child, log, send)
        finally:
            child.terminate()
            child.wait()
            _echo(log)
    if node.index == 0:
        code = supervise.read_report(folder).exit_code
        return -signal.SIGKILL if code is None else code
    ended = ended or _until(lambda: node.must_stop or _ended(node), 60)
    return int(ended["code"]) if isinstance(ended, dict) else -signal.SIGTERM


def _attend(
    node: Node, folder: Path, child: "subprocess.Popen[bytes]", log: IO[bytes], send: Callable[[], None]
) -> Any:
    notes_due = report_due = 0.0
    while child.poll() is None and not node.must_stop:
        _echo(log)
        if (now := time.monotonic()) >= notes_due:
            notes_due = now + _NOTES_EVERY_S
            with _tolerated():
                send()
                if node.index and (ended := _ended(node)):
                    return ended
                if (head := folder / remote.HEAD).exists():
                    node.write(remote.HEAD, {"start": node.start, "address": head.read_text()})
                    head.unlink()
                if node.index == 0 and now >= report_due and (folder / supervise.REPORT).exists():
                    node.write(remote.REPORT, asdict(replace(supervise.read_report(folder), exit_code=None)))
                    report_due = now + _REPORT_EVERY_S
                    if node.read(remote.CANCELLED):  # By a runner that could not reach the engine.
                        node.signalled.set()
        time.sleep(_POLL_S)
    return None


def _ended(node: Node) -> Any:
    note = node.read(remote.ENDED)
    return note if note and note["start"] == node.start else None


def _environment(plan: dict[str, Any], folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    own = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [supervise.code_path(folder), os.environ.get("PYTHONPATH")])
        ),
    }
    return inherited | plan["environment"] | plan["site"]["environment"] | own


def _echo(log: IO[bytes]) -> None:
    with suppress(OSError):
        sys.stdout.buffer.write(log.read())
        sys.stdout.flush()


@contextmanager
def _uploading(checkpoints: Checkpoints) -> Iterator[None]:
    """Upload checkpoints in the background, so that training never waits for the network."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(_NOTES_EVERY_S):
            with _tolerated():
                checkpoints.advance()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
    thread.join()


def _upload_the_rest(node: Node, checkpoints: Checkpoints, code: int) -> None:
    if code < 0 and checkpoints.nodes > 1:  # A node is gone, and its shards with it.
        return
    seconds = _LAST_UPLOAD_AFTER_FAILURE_S if code else _LAST_UPLOAD_S
    try:
        done = _until(lambda: _patiently(node, code, checkpoints.drain), seconds)
    except OSError as error:
        if code:  # The trainer's own error is the one to report.
            return
        raise _NotUploaded(error) from None
    if not done and not code:
        raise _NotUploaded("another node's shards of the last checkpoint never arrived")


def _patiently(node: Node, code: int, action: Callable[[], Any]) -> Any:
    """After a trainer has succeeded, this node's disk holds the only copy of its last checkpoint."""
    deadline = time.monotonic() + _OUTAGE_S
    while code == 0 and not node.must_stop and time.monotonic() < deadline:
        with _tolerated():
            return action()
        time.sleep(_NOTES_EVERY_S)
    return action()


@contextmanager
def _tolerated() -> Iterator[None]:
    """Training goes on through an outage of the bucket. The last upload is the one that must succeed."""
    try:
        yield
    except OSError as error:
        print(f"warning: the output cannot be reached, and will be tried again: {error}", file=sys.stderr)


def _until(condition: Callable[[], Any], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("job")
    parser.add_argument("--index", type=int, default=0)
    parser.add_argument("--address", default="127.0.0.1", help="where the other nodes reach this one")
    parser.add_argument("--parent", type=int, help="stop when this process is gone")
    sys.exit(run(**vars(parser.parse_args())))
