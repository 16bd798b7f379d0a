"""How to read a framework's log. Each framework describes its own as `FORMAT` in its `logs` submodule."""

import functools
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from rl_recipes.base.curves import Curve
from rl_recipes.jobs import frameworks

GPU_OOM = r"(?:CUDA|HIP)(?: [Ee]rror:)? out of memory|_STATUS_ALLOC_FAILED|Cuda failure.{0,20}out of memory"
FIX_CHECKPOINT = "Check that the output can be written and has room, and resume."
FIX_REWARD = "Mend the reward function, and test it with `recipe try`."
FIX_SETTING = "Correct the setting that the error names; `recipe check` finds most of these before a run."


@dataclass(frozen=True)
class Sign:
    """An error that a log may hold, with its kind and its fix. Both of its patterns must match."""

    kind: str
    fix: str
    message: str = ""
    """A pattern for the error's own line."""
    frames: str = ""
    """A pattern for the `File "…", in …` lines of its traceback."""
    takes_precedence: bool = False
    """Whether it is tried first, because the error may quote another or be raised in any phase."""


@dataclass
class Progress:
    """How far a run has come, by the lines of its console log that have been read so far."""

    steps: Curve = field(default_factory=Curve)
    validations: Curve = field(default_factory=Curve)
    total_steps: int | None = None
    save_every: int | None = None
    saved_step: int | None = None
    finished: bool = False
    last_metric: str = ""
    """The name that ended the last step's line. It shows whether a later line was cut short."""


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    step: re.Pattern[str]
    """Finds the line of a training step."""
    step_mark: bytes
    """Every such line holds this. A log is searched for marks first, which is far faster."""
    signs: Sequence[Sign] = ()
    """Of several with one kind, the first that matches wins."""
    native_metrics: Mapping[str, str] = field(default_factory=dict)
    """The runner's names for those of the framework's metrics that metrics.jsonl has only under `native`."""
    read_line: Callable[[Progress, str, bool], None] | None = None
    """Updates the progress from a line's text. The flag is false if the end of the file cut the line off."""
    progress_marks: Sequence[bytes] = ()
    """Every line that `read_line` needs, other than a step's, holds one of these."""


@functools.cache
def formats(framework: str | None = None) -> dict[str, LogFormat]:
    """Return that framework's format by name, or every one for a bare log, whose framework is unknown."""
    return {name: _load(name) for name in ([framework] if framework else frameworks.names())}


def _load(framework: str) -> LogFormat:
    """Load the submodule without its package, whose rules would make `recipe status` a quarter slower."""
    path = frameworks.FOLDER / framework / "logs.py"
    spec = importlib.util.spec_from_file_location(f"{frameworks.PACKAGE}.{framework}.logs", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return cast(LogFormat, module.FORMAT)
