"""The errors that Python, the libraries and the schedulers print under any framework, with their fixes."""

import functools
import re

from rl_recipes.jobs import logs
from rl_recipes.jobs.logs import FIX_CHECKPOINT, FIX_REWARD, FIX_SETTING, GPU_OOM, Sign

RESUME = "Start the run again on the same output, and it goes on from its last checkpoint."
MORE_HOST_MEMORY = "Give the run more host memory, or turn off offloading, or use fewer workers."
MORE_DISK = "Make room on that disk, or keep fewer checkpoints, and resume."
LOWER_LEARNING_RATE = "Start a new run with a lower learning rate. The last sound checkpoint is kept."

# The first match wins, so the order of the kinds here is also their precedence.
_COMMON = [
    Sign("gpu-oom", "Halve the micro-batch or token budget; `recipe fit` finds sizes that fit.", GPU_OOM),
    Sign(
        "tpu-oom",
        "Halve the micro-batch, shorten the sequences, or use more chips.",
        r"RESOURCE_EXHAUSTED.{0,300}(?i:hbm|vmem|to (?:allocate|reserve))|out of memory in memory space",
    ),
    Sign(
        "host-oom",
        "Give the container a larger /dev/shm, as with Docker's --shm-size.",
        r"out of shared memory|insufficient shared memory|/dev/shm.{0,200}No space left",
    ),
    Sign(
        "host-oom",
        MORE_HOST_MEMORY,
        r"running low on memory|\b(?:_Array)?MemoryError|Cannot allocate memory|can't allocate memory"
        r"|std::bad_alloc|RESOURCE_EXHAUSTED: Out of memory|oom[-_]kill event|OOMKilled",
    ),
    Sign(
        "checkpoint-write",
        MORE_DISK,
        r"No space left on device|Disk quota exceeded|ENOSPC"
        r"|PytorchStreamWriter failed|unexpected pos \d+ vs",
    ),
    Sign("checkpoint-write", FIX_CHECKPOINT, frames=r"(?m)in _?save_checkpoint$"),
    Sign(
        "reward-function", FIX_REWARD, frames=r"(?m)/custom_reward\.py\"|in \w*compute_(?:score|reward)\w*$"
    ),
    Sign("reward-function", FIX_REWARD, r"The reward function"),
    Sign(
        "preempted", RESUME, r"\*\*\* (?:JOB|STEP) .{0,100}CANCELLED AT|SIGTERM received|node was preempted"
    ),
    Sign(
        "network",
        "Check the network. The runner keeps a trainer offline, so what it reads must be on disk.",
        r"Connect(?:ion)?Error|ConnectTimeout|ReadTimeout|NameResolutionError|OfflineModeIsEnabled|gaierror"
        r"|LocalEntryNotFoundError|MaxRetryError|ConnectionRefused|DistNetworkError|HTTPError: 5\d\d"
        r"|couldn't connect to|Network is unreachable|Temporary failure in name resolution",
    ),
    Sign(
        "config",
        FIX_SETTING,
        r"hydra\.errors|omegaconf\.errors|Config\w*Error|Could not (?:override|append)|is not in struct"
        r"|Error parsing override|LexerNoViableAlt|^mismatched input|Missing mandatory value"
        r"|Cannot find primary config|Could not find '|Error in call to target|(?:must|should) be divisible",
    ),
    Sign("other", LOWER_LEARNING_RATE, r"DivergedError", takes_precedence=True),
    Sign(
        "other",
        "A process died and left no error. Look for the kernel's OOM killer in `dmesg`.",
        r"worker died|ActorDiedError|WorkerCrashedError|(?:^|\d )Killed\b",
    ),
]
_UNKNOWN = Sign("other", "Read the log from that line.")

DECISIVE = frozenset({"gpu-oom", "tpu-oom", "host-oom", "checkpoint-write", "reward-function"})
"""Kinds that no healthy run prints. Libraries log errors of the other kinds and carry on."""

# What a process prints when it passes on another's error, or notices that the other is gone.
ECHO = re.compile(
    r"RayTaskError|Ray\w*ActorError|Actor(?:Died|Unavailable)Error|WorkerCrashedError|worker died|SystemExit"
    r"|RolloutError|EngineDeadError|EngineGenerateError|Engine core initialization failed|ChildFailedError"
    r"|CancelledError|ExceptionGroup|Connection (?:closed|reset) by peer|BrokenPipeError|collective operation"
    r"|SIGTERM received|\d Killed\b|Caught \w+ in DataLoader|HYDRA_FULL_ERROR"
)

# Errors that come with no traceback.
BARE = re.compile(
    r"^(?:Could not (?:override|append to) |Error parsing override|LexerNoViableAlt|mismatched input "
    r"|Missing mandatory value|Error in call to target|Key '[^']*' is not in struct|Fatal Python error"
    r"|Cannot find primary config|In '[^']*': Could not find |Set the environment variable HYDRA_FULL_ERROR"
    r"|A worker died|OOMKilled|terminate called .*bad_alloc|CUDA Error: out of memory)"
    r"|running low on memory|oom[-_]kill event|CANCELLED AT|\*\*\* SIGTERM received|: line \d+: +\d+ Killed\b"
    r"|^Killed$|^(?:.*: line \d+: +\d+ )?(?:Segmentation fault|Bus error|Aborted)(?: +\(core dumped\)|$|  )"
    r"|^terminate called |Watchdog caught collective operation timeout"
)

# The line before a traceback that was caught and only logged.
HARMLESS = re.compile(r"^Exception ignored|^--- Logging error|^\W{0,3}(?:WARNING|W\d{4} )|\b(?:WARNING)\b")

MARKS = [
    *(b"Traceback", b"Error", b"Exception", b'  File "', b"Fatal Python", b"worker died", b"low on memory"),
    *(b"Could not ", b"mismatched input", b"Missing mandatory", b"not in struct", b"bad_alloc"),
    *(b"kill event", b"Killed", b"CANCELLED AT", b"SIGTERM", b"HYDRA_FULL"),
    *(b"Segmentation", b"Bus error", b"Aborted", b"terminate called", b"Watchdog"),
]
"""Every error that these tables know has one of these in or near it."""


def identify(message: str, frames: str, framework: str | None) -> Sign:
    """Return the sign that an error's line and its traceback's frames match, or one of kind `other`."""
    signs = _ranked(framework)
    matching = (each for each in signs if re.search(each.message, message) and re.search(each.frames, frames))
    return next(matching, _UNKNOWN)


@functools.cache
def _ranked(framework: str | None) -> list[Sign]:
    """Order all signs by kind. Within a kind a framework's come first, as they give the exact fix."""
    kinds = [sign.kind for sign in _COMMON]
    specific = [sign for each in logs.formats(framework).values() for sign in each.signs]
    return sorted(specific + _COMMON, key=lambda sign: (not sign.takes_precedence, kinds.index(sign.kind)))
