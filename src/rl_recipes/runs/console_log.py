"""Reads the history of a run out of verl's console output, from its first releases to today's."""

import re
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rl_recipes.base.documents import short
from rl_recipes.base.problems import refusal
from rl_recipes.runs import causes, scan, signs
from rl_recipes.runs.curves import Curve
from rl_recipes.runs.history import NATIVE, History
from rl_recipes.runs.scan import Line

# verl's name -> the common one. Where several have one common name, the first that a line has wins.
_FIGURES = {
    "critic/score/mean": "reward",  # critic/rewards has the KL penalty taken off.
    "critic/score/min": "reward_min",
    "critic/score/max": "reward_max",
    "actor/loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/reward_kl_penalty": "kl",
    "critic/kl": "kl",
    "actor/kl_loss": "kl",
    "response_length/mean": "response_tokens",
    "timing_s/step": "step_seconds",
    "timing_s/save_checkpoint": "save_seconds",
    "timing_s/gen": "rollout_seconds",
    "timing/gen": "rollout_seconds",
    "perf/total_num_tokens": "tokens",
    "prompt_length/mean": "prompt_tokens",
    "actor/perf/max_memory_allocated_gb": "peak_memory_gib",
    "perf/max_memory_allocated_gb": "peak_memory_gib",
    **NATIVE,
    "actor/entropy_loss": "entropy",
}
_VALIDATION = ("val-core/", "val/")
_MAX_VALIDATION_FIGURES = 32
# numpy 2 and torch print their scalars wrapped, as in np.float64(0.5).
_NUMBER = re.compile(r"(?:[\w.]{1,20}\()?([-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))", re.IGNORECASE)

_SETTING = re.compile(r"(Total training steps: |'save_freq': |trainer\.save_freq=)(-?\d{1,8})")
_SAVED = re.compile(
    r"(?:local_global_step_folder:|Resuming from|Saving actor checkpoint to) .*step_(\d{1,8})"
)
_FINISHED = "Final validation metrics"
_MARKS = (b"step:", b"save_freq", b"Total training steps", b"global_step_", _FINISHED.encode())


def read(log: Path) -> History:
    reader = _Reader()
    try:
        for line in scan.lines(log, marked=(*_MARKS, *causes.STEP_MARKS), around=signs.MARKS):
            reader.read(line)
    except zlib.error as error:
        raise refusal(short(log), f"It cannot be unpacked: {error}.", "Copy the file again.") from None
    cause = reader.errors.cause()
    if reader.finished and cause and cause.kind != "checkpoint-write":  # Old releases save last of all.
        cause = None
    state = "failed" if cause else "succeeded" if reader.finished else "unknown"
    if cause and cause.message.startswith("KeyboardInterrupt"):
        state, cause = "cancelled", None
    if state == "unknown" and _has_writer(log):
        state = "running"
    return History(
        name=short(log),
        state=state,
        log=log,
        steps=reader.steps,
        validations=reader.validations,
        total_steps=reader.total_steps,
        cause=cause,
        # A copy's date says nothing of the run, so only a log that is being written can be timed.
        idle_seconds=time.time() - log.stat().st_mtime if state == "running" else None,
        save_every=reader.save_every,
        saved_step=reader.saved_step,
    )


@dataclass
class _Reader:
    steps: Curve = field(default_factory=Curve)
    validations: Curve = field(default_factory=Curve)
    errors: causes.Errors = field(default_factory=causes.Errors)
    total_steps: int | None = None
    save_every: int | None = None
    saved_step: int | None = None
    finished: bool = False
    """Ray's workers often crash as they are shut down, which is no failure of the run."""
    last_key: str = ""

    def read(self, line: Line) -> None:
        text = line.text
        if found := causes.STEP.search(text):
            self.errors.survive()
            if found[1]:
                self._step(int(found[1]), text[found.end() :], line.complete)
            return
        self.errors.read(line)
        if _FINISHED in text:
            self.finished = True
        elif text.startswith("Error executing job"):  # Of a later start that shares the log.
            self.finished = False
        elif "step_" in text and (saved := _SAVED.search(text[:2000])):
            self.saved_step = int(saved[1])
        elif setting := _SETTING.search(text):
            number = max(int(setting[2]), 0) or None
            if setting[1].startswith("Total"):
                self.total_steps, self.finished = number, False
            else:
                self.save_every = number

    def _step(self, step: int, text: str, complete: bool) -> None:
        pairs = dict(item.rpartition(":")[::2] for item in text.split(" - "))
        last_key = next(reversed(pairs))
        if not complete and self.last_key not in ("", last_key):
            del pairs[last_key]  # The file ends in the middle of this line, perhaps of this number.
        figures = {
            name: value
            for key, name in reversed(_FIGURES.items())
            if key in pairs and (value := _number(pairs[key])) is not None
        }
        if pairs.get("actor/grad_norm") == "0.000":  # Old releases round, so this need not be zero.
            del figures["grad_norm"]
        if any(prefix in text for prefix in _VALIDATION):
            keys = [key for key in pairs if key.startswith(_VALIDATION)][:_MAX_VALIDATION_FIGURES]
            scores = {key[:200]: value for key in keys if (value := _number(pairs[key])) is not None}
            if scores:
                self.validations.add({"step": step, **scores})
        if any(key.startswith(("actor/", "critic/", "global_seqlen/", "training/")) for key in pairs):
            self.steps.add({"step": step, **figures, **_rollout_speed(figures)})
            self.last_key, self.finished = last_key, step == self.total_steps
            if "save_seconds" in figures:
                self.saved_step = step


def _number(text: str) -> float | None:
    found = _NUMBER.match(text)
    return float(found[1]) if found else None


def _rollout_speed(figures: dict[str, float]) -> dict[str, float]:
    """verl's own throughput counts the prompts too, over the whole step."""
    try:
        response = figures["response_tokens"]
        generated = figures["tokens"] * response / (response + figures["prompt_tokens"])
        return {"rollout_tokens_per_s": generated / figures["rollout_seconds"]}
    except (KeyError, ZeroDivisionError):
        return {}


def _has_writer(log: Path) -> bool:
    """Whether a process on this machine holds the log open for writing, which the link's mode shows."""
    target = log.resolve()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                if link.readlink() == target and link.lstat().st_mode & 0o200:
                    return True
    return False
