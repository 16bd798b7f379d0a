"""Runs the trainer on one node under the supervisor, and relays its state to the run's output."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from rl_trainer import remote, supervise
from rl_trainer.remote.context import POLL_S, SYNC_EVERY_S, Node, NodeError, tolerating_outage, wait_until

_REPORT_EVERY_S = 15
_JOIN_S = 3600
"""For the slowest node to fetch the model."""


def command_for(node: Node) -> list[str]:
    """Return the plan's command. On several nodes, the framework's `nodes` module wraps it."""
    if node.count == 1:
        return list(node.plan["command"])
    module = ["python", "-m", f"rl_trainer.{node.plan['framework']}.nodes", f"--address={node.address}"]
    if node.index == 0:
        return [*module, f"--nodes={node.count}", f"--wait={_JOIN_S}", "--", *node.plan["command"]]
    # The address may be from an earlier start, whose head no longer listens.
    head = wait_until(lambda: node.must_stop or _if_listening(node.read(remote.HEAD)), _JOIN_S)
    if not isinstance(head, dict):
        raise NodeError("It could not reach node 0.", "Let the job's nodes reach each other on any port.")
    node.start = head["start"]
    return [*module, f"--join={head['address']}"]


def _if_listening(head: Any) -> Any:
    host, _, port = head["address"].rpartition(":") if head else ("", "", "")
    with suppress(OSError, ValueError), socket.create_connection((host.strip("[]"), int(port)), timeout=5):
        return head
    return None


def run(node: Node, folder: Path, command: list[str], send: Callable[[], None]) -> int:
    """Return the trainer's exit code, on whichever node it ran. Its log is printed too, for the engine."""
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
            ended = _relay_until_exit(node, folder, child, log, send)
        finally:
            child.terminate()
            child.wait()
            _echo(log)
    if node.index == 0:
        code = supervise.read_report(folder).exit_code
        return -signal.SIGKILL if code is None else code
    ended = ended or wait_until(lambda: node.must_stop or node.read_current(remote.ENDED), 60)
    return int(ended["code"]) if isinstance(ended, dict) else -signal.SIGTERM


def _relay_until_exit(
    node: Node, folder: Path, child: "subprocess.Popen[bytes]", log: IO[bytes], send: Callable[[], None]
) -> Any:
    """Send the log, series and report while the trainer runs. Returns node 0's ending, if that stops it."""
    sync_due = report_due = 0.0
    while child.poll() is None and not node.must_stop:
        _echo(log)
        if (now := time.monotonic()) >= sync_due:
            sync_due = now + SYNC_EVERY_S
            with tolerating_outage():
                send()
                if node.index and (ended := node.read_current(remote.ENDED)):
                    return ended
                if (head := folder / remote.HEAD).exists():
                    node.write(remote.HEAD, {"start": node.start, "address": head.read_text()})
                    head.unlink()
                if node.index == 0 and now >= report_due and (folder / supervise.REPORT).exists():
                    node.write(remote.REPORT, asdict(replace(supervise.read_report(folder), exit_code=None)))
                    report_due = now + _REPORT_EVERY_S
                    if node.read(remote.CANCELLED):  # By a runner that could not reach the engine.
                        node.stop_requested.set()
        time.sleep(POLL_S)
    return None


def _environment(plan: dict[str, Any], folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    code_paths = [supervise.code_path(folder), os.environ.get("PYTHONPATH")]
    own = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, code_paths)),
    }
    return inherited | plan["environment"] | plan["site"]["environment"] | own


def _echo(log: IO[bytes]) -> None:
    with suppress(OSError):
        sys.stdout.buffer.write(log.read())
        sys.stdout.flush()
