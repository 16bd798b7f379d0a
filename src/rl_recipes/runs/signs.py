"""What errors look like in a log: the tables behind `rl_recipes.runs.causes`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Sign:
    kind: str
    fix: str
    message: str = ""
    """A pattern for the error's own line."""
    frames: str = ""
    """A pattern for the `File "…", in …` lines of its traceback. Both must match."""

    def matches(self, message: str, frames: str) -> bool:
        return bool(re.search(self.message, message) and re.search(self.frames, frames))


RESUME = "Start the run again on the same output, and it goes on from its last checkpoint."
MORE_HOST_MEMORY = "Give the run more host memory, or turn off offloading, or use fewer workers."
MORE_DISK = "Make room on that disk, or keep fewer checkpoints, and resume."
CALM_DOWN = "Start a new run with a lower learning rate. The last sound checkpoint is kept."
READ_ON = "Read the log from that line."

_GPU_FULL = r"(?:CUDA|HIP)(?: [Ee]rror:)? out of memory|_STATUS_ALLOC_FAILED|Cuda failure.{0,20}out of memory"
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_SAVING = r"(?m)in _?save_checkpoint$|/orbax/.*in \w*(?:save|finalize|write|commit)\w*$"
_SCORING = (
    r"(?m)/reward_(?:manager|score)/|/custom_reward\.py\"|in \w*compute_(?:score|reward)\w*$"
    r"|in (?:get_custom_reward_fn|load_reward_manager)$"
)


def _smaller(prefix: str, micro_batch: str, tokens: str) -> str:
    return f"Halve {prefix}.{micro_batch}, or with dynamic batches {prefix}.{tokens}."


_UPDATE = ("ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu")
_LOG_PROB = ("log_prob_micro_batch_size_per_gpu", "log_prob_max_token_len_per_gpu")

# The first match wins, so a sign that knows the phase comes before one that knows only the kind.
SIGNS = [
    # First, because it quotes an error of the environment's, which may be of any kind.
    Sign(
        "reward-function",
        "Mend the environment or what it calls, test it with `recipe try`, and resume.",
        r"TooManyFailuresError",
    ),
    Sign("other", CALM_DOWN, r"DivergedError"),
    Sign(
        "gpu-oom",
        f"Raise {_ROLLOUT}.gpu_memory_utilization, or lower {_ROLLOUT}.max_model_len.",
        r"No available memory for the cache blocks|larger than the available KV cache|stored in KV cache",
    ),
    Sign(
        "gpu-oom",
        f"Lower {_ROLLOUT}.gpu_memory_utilization, or stop whatever else is using the GPU.",
        r"Free memory on device.{0,80}is less than|out of memory at .{0,200}cumem_allocator",
    ),
    Sign("gpu-oom", _smaller("critic", *_UPDATE), _GPU_FULL, r"update_critic|compute_values"),
    Sign("gpu-oom", _smaller(_ACTOR, *_UPDATE), _GPU_FULL, r"update_actor|update_policy"),
    Sign("gpu-oom", _smaller("actor_rollout_ref.ref", *_LOG_PROB), _GPU_FULL, r"ref_log_prob"),
    Sign("gpu-oom", _smaller(_ROLLOUT, *_LOG_PROB), _GPU_FULL, r"compute_(?:old_)?log_prob"),
    Sign("gpu-oom", f"Lower {_ROLLOUT}.gpu_memory_utilization.", _GPU_FULL, r"/vllm/|/sglang/|wake_up"),
    Sign("gpu-oom", "Halve the micro-batch or token budget; `recipe fit` finds sizes that fit.", _GPU_FULL),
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
    Sign(
        "checkpoint-write", "Check that the output can be written and has room, and resume.", frames=_SAVING
    ),
    Sign(
        "reward-function",
        "verl has no scorer for the rows' data_source. Name yours in reward.custom_reward_function.path.",
        r"NotImplementedError",
        r"default_compute_score|_select_rm_score_fn",
    ),
    Sign("reward-function", "Mend the reward function, and test it with `recipe try`.", frames=_SCORING),
    Sign(
        "reward-function", "Mend the reward function, and test it with `recipe try`.", "The reward function"
    ),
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
        "Correct the setting that the error names; `recipe check` finds most of these before a run.",
        r"hydra\.errors|omegaconf\.errors|Config\w*Error|Could not (?:override|append)|is not in struct"
        r"|Error parsing override|LexerNoViableAlt|^mismatched input|Missing mandatory value"
        r"|Cannot find primary config|Could not find '"
        r"|Error in call to target|Total available GPUs|must be divisible|should be divisible",
    ),
    Sign(
        "config",
        "Correct the setting that the error names; `recipe check` finds most of these before a run.",
        frames=r"(?m)in _?validate_config$|/config/\w+\.py\", line \d+, in (?:__post_init__|validate)$",
    ),
    Sign(
        "config",
        "Correct the path of the data or the model.",
        r"FileNotFoundError|HFValidationError|RepositoryNotFoundError|GatedRepoError|Repo id must",
        r"rl_dataset|from_pretrained",
    ),
    Sign(
        "config",
        "Raise data.max_prompt_length, or set data.filter_overlong_prompts=true.",
        r"sequence_length=\d+ is larger than|Prompt length \d+ is longer than",
    ),
    Sign(
        "other",
        "A process died and left no error. Look for the kernel's OOM killer in `dmesg`.",
        r"worker died|ActorDiedError|WorkerCrashedError|(?:^|\d )Killed\b",
    ),
]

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
