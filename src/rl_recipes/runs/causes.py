"""Finds the error that ended a run: the first real one in its log, not the last one that Ray printed."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rl_recipes.launchers import Exit

_MAX_LINE_BYTES = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Cause:
    kind: str
    message: str
    fix: str
    line: int | None = None
    """In the log."""


# Kind, what gives it away in the error or in its traceback, and the smallest fix. The first match wins.
_KINDS = [
    (
        "gpu-oom",
        r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED|No available memory for the cache blocks",
        "Lower the micro-batch or token budget of the phase that failed, or vLLM's share of the GPU.",
    ),
    (
        "tpu-oom",
        r"RESOURCE_EXHAUSTED.*(?i:hbm|vmem|allocat|reserve)|Ran out of memory in memory space",
        "Lower the micro-batch, or use more chips.",
    ),
    (
        "host-oom",
        r"running low on memory|\bMemoryError|Cannot allocate memory|can't allocate memory|std::bad_alloc",
        "Give the run more host memory, or use fewer workers or a smaller model.",
    ),
    (
        "checkpoint-write",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed|in _?save_checkpoint",
        "Make room in the output folder, or keep fewer checkpoints.",
    ),
    (
        "reward-function",
        r"in \w*compute_score|(?i:reward function)",
        "Mend the reward function; the traceback above that line shows where it failed.",
    ),
    (
        "network",
        r"ConnectionError|ConnectError|ConnectTimeout|NameResolutionError|OfflineModeIsEnabled",
        "Check the network. The runner keeps a trainer offline, so what it reads must be on disk.",
    ),
    (
        "config",
        r"hydra\.errors|omegaconf\.errors|Config\w+Error|Could not (override|append)|in validate_config",
        "Correct the setting that the error names.",
    ),
]
_FIXES = {kind: fix for kind, _, fix in _KINDS} | {
    "preempted": "Run the same command with the same --output to go on from the last checkpoint.",
    "other": "Read the log from that line.",
}

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SPEAKER = re.compile(r"(\([\w.:<> -]*(?:pid=\d+|raylet)[^()]*\) ?|\[rank\d+\]: ?)*")
_EXCEPTION = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:Error|Exception|Exit)\w*(?:\([\w.]+\))?(?::|$)")
# What Ray prints when it passes an error on, or notices that a process is gone.
_ECHO = re.compile(
    r"RayTaskError|Ray\w*ActorError|Actor(Died|Unavailable)Error|WorkerCrashedError|SystemExit"
)
_FATAL = re.compile(
    r"Could not (override|append to) |running low on memory|Fatal Python error|\*\*\* SIG(?!TERM)"
)
_PROGRESS = re.compile(r"step:\d+ - ")


def explain(log: Path, offset: int, exit: Exit) -> Cause:
    """Why the attempt whose log begins at byte `offset` ended with `exit`."""
    if exit.oom_killed:
        return Cause(
            kind="host-oom", message="The kernel killed it for lack of memory.", fix=_FIXES["host-oom"]
        )
    if exit.code < 0 and (name := signal.Signals(-exit.code).name) in ("SIGKILL", "SIGTERM", "SIGHUP"):
        return Cause(kind="preempted", message=f"The trainer was ended by {name}.", fix=_FIXES["preempted"])
    fallback = Cause(
        kind="other", message=f"The trainer exited with {exit.code}.", fix="Read the end of the log."
    )
    return first_error(log, offset) or fallback


def first_error(log: Path, offset: int = 0) -> Cause | None:
    """The first error that no training step followed. An echo counts only if nothing else went wrong."""
    first = echo = None
    frames: dict[str, list[str]] = {}
    for number, speaker, text in _lines(log, offset):
        if _PROGRESS.match(text):
            first = echo = None
        elif text.startswith("Traceback"):
            frames[speaker] = []
        elif text.lstrip().startswith('File "') and speaker in frames:
            frames[speaker] = [*frames[speaker][-200:], text]
        elif first is None and ((speaker in frames and _EXCEPTION.match(text)) or _FATAL.search(text)):
            cause = _classify(text, frames.get(speaker, []), number)
            if _ECHO.search(text):
                echo = echo or cause
            else:
                first = cause
                frames.clear()
    return first or echo


def _classify(message: str, frames: list[str], line: int) -> Cause:
    evidence = "\n".join([*frames, message])
    kind = next((kind for kind, sign, _ in _KINDS if re.search(sign, evidence)), "other")
    return Cause(kind=kind, message=message[:1000], fix=_FIXES[kind], line=line)


def _lines(log: Path, offset: int) -> Iterator[tuple[int, str, str]]:
    """Each line's number, the process that printed it, and its text without colours."""
    number = 1
    with log.open("rb") as file:
        while raw := file.readline(_MAX_LINE_BYTES):
            if file.tell() > offset:
                line = _COLOUR.sub("", raw.decode(errors="replace")).rstrip().rpartition("\r")[2]
                speaker = _SPEAKER.match(line)
                split = speaker.end() if speaker else 0
                yield number, line[:split].strip(), line[split:]
            number += raw.endswith(b"\n")
