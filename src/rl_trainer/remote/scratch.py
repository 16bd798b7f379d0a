"""A job's folder on a node's own disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rl_trainer import remote, supervise
from rl_trainer.remote.context import NodeError, wait_until

_LOCK = ".node-lock"


@contextmanager
def claim_folder(job: str) -> Iterator[Path]:
    """Lock and yield an empty folder, at one path on every node since verl passes absolute paths."""
    scratch = Path(os.environ.get(remote.SCRATCH) or "/tmp/rl-recipes")
    scratch.mkdir(parents=True, exist_ok=True)
    for path in scratch.glob(f"*{_LOCK}"):  # A node program that was killed has left its checkpoints.
        with suppress(OSError), path.open() as left:
            if _try_lock(left):
                shutil.rmtree(path.with_suffix(""))
                path.unlink()
    with (scratch / f"{job}{_LOCK}").open("w") as lock:
        # The supervisor of an earlier start may still be stopping its trainer.
        if not wait_until(lambda: _try_lock(lock), 3 * supervise.GRACE_S):
            raise NodeError(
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
