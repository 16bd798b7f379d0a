"""Copies a run to its bucket in the background, so that training never waits for the network."""

import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from rl_recipes.base import console
from rl_recipes.base.problems import Refused, refusal
from rl_recipes.runs import buckets
from rl_recipes.runs.plan import Plan
from rl_trainer.checkpoints import CheckpointFolder
from rl_trainer.durable import Store, step_of

STAGING = ".uploading"
_POLL_S = 1
_RESULTS_EVERY_S = 30


class Uploader:
    def __init__(self, plan: Plan, attempt: int) -> None:
        self.plan, self.attempt = plan, attempt
        self._checkpoint_folder = CheckpointFolder.of(plan.framework, plan.folder)
        self.superseded = False
        """Set once another runner has taken the bucket's run over."""
        self._sent: dict[Path, Any] = {}
        self._uploaded: Path | None = None
        self._results_due = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Upload what is left. Raises `Refused` if the bucket cannot be brought up to date."""
        self._stop.set()
        self._thread.join()
        self._results_due = 0.0
        self._sync()

    def _loop(self) -> None:
        wait_s = 0
        while not self._stop.wait(wait_s) and not self.superseded:
            try:
                self._sync()
                wait_s = _POLL_S
            except Refused as refused:
                console.say(f"warning: {refused.problems[0].message} Trying again in {_RESULTS_EVERY_S} s.")
                wait_s = _RESULTS_EVERY_S

    def _sync(self) -> None:
        folder = self.plan.folder
        checkpoint = self._checkpoint_folder.latest()
        if checkpoint == self._uploaded and time.monotonic() < self._results_due:
            return
        with buckets.connect(self.plan.output) as store:
            stored = buckets.stored_record(store)
            if stored and not buckets.is_current(folder, stored):
                self.superseded = True
                message = f"Another runner has taken over {self.plan.output}."
                raise refusal("--output", message, "Follow that one with `recipe status`.")
            # The series go first: a complete checkpoint is never ahead of the bucket's metrics.
            buckets.push(store, folder, self._sent, inputs=True)
            self._results_due = time.monotonic() + _RESULTS_EVERY_S
            if checkpoint and checkpoint != self._uploaded:
                self._upload(store, checkpoint)
            self._uploaded = checkpoint

    def _upload(self, store: Store, checkpoint: Path) -> None:
        step = step_of(checkpoint)
        if not store.damage(step):
            return
        # Hard links keep the files alive if the trainer prunes this checkpoint during a slow upload.
        staging, name = self.plan.folder / STAGING, checkpoint.relative_to(self.plan.folder)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            shutil.copytree(
                checkpoint, staging / name, copy_function=os.link, ignore=shutil.ignore_patterns(".*")
            )
            # If it has a successor by now, it may have been half pruned; the next round takes that one.
            if self._checkpoint_folder.latest() == checkpoint:
                store.upload(staging, name.as_posix(), step, attempt=self.attempt)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
