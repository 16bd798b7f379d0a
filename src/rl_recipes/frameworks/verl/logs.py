"""The lines, metric names and errors in verl's console output, from its first releases to today's."""

import re
from contextlib import suppress

from rl_recipes.jobs.logs import FIX_REWARD, FIX_SETTING, GPU_OOM, LogFormat, Progress, Sign

_NATIVE_METRICS = {
    "critic/vf_loss": "critic_loss",
    "critic/grad_norm": "critic_grad_norm",
    "critic/advantages/min": "advantage_min",
    "critic/advantages/max": "advantage_max",
    "actor/pg_loss": "policy_loss",
    "actor/entropy": "entropy",
    "timing_s/testing": "validation_seconds",
}
# verl's name -> the runner's. Where several share a name, the first that a line has wins.
METRICS = {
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
    **_NATIVE_METRICS,
    "actor/entropy_loss": "entropy",
}
_TRAINING = ("actor/", "critic/", "global_seqlen/", "training/")
_VALIDATION = ("val-core/", "val/")
_MAX_VALIDATION_METRICS = 32

_STEP = re.compile(r"step:(?<![\w/]step:)(\d{1,8}) - ")
# numpy 2 and torch print their scalars wrapped, as in np.float64(0.5).
_NUMBER = re.compile(r"(?:[\w.]{1,20}\()?([-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))", re.IGNORECASE)
_SETTING = re.compile(r"(Total training steps: |'save_freq': |trainer\.save_freq=)(-?\d{1,8})")
_SAVED = re.compile(
    r"(?:local_global_step_folder:|Resuming from|Saving actor checkpoint to) .*step_(\d{1,8})"
)
_FINISHED = "Final validation metrics"


def _read_line(progress: Progress, text: str, complete: bool) -> None:
    if step := _STEP.search(text):
        _read_step(progress, int(step[1]), text[step.end() :], complete)
    elif _FINISHED in text:
        progress.finished = True
    elif text.startswith("Error executing job"):  # Of a later start that shares the log.
        progress.finished = False
    elif "step_" in text and (saved := _SAVED.search(text[:2000])):
        progress.saved_step = int(saved[1])
    elif setting := _SETTING.search(text):
        number = max(int(setting[2]), 0) or None
        if setting[1].startswith("Total"):
            progress.total_steps, progress.finished = number, False
        else:
            progress.save_every = number


def _read_step(progress: Progress, step: int, text: str, complete: bool) -> None:
    pairs = dict(item.rpartition(":")[::2] for item in text.split(" - "))
    last_metric = next(reversed(pairs))
    if not complete and progress.last_metric not in ("", last_metric):
        del pairs[last_metric]  # The file ends in the middle of this line, perhaps of this number.
    figures = {
        name: float(number[1])
        for key, name in reversed(METRICS.items())
        if key in pairs and (number := _NUMBER.match(pairs[key]))
    }
    if pairs.get("actor/grad_norm") == "0.000":  # Old releases round, so this need not be zero.
        del figures["grad_norm"]
    with suppress(KeyError, ZeroDivisionError):  # verl's own throughput counts prompts, over the whole step.
        response = figures["response_tokens"]
        generated = figures["tokens"] * response / (response + figures["prompt_tokens"])
        figures["rollout_tokens_per_s"] = generated / figures["rollout_seconds"]
    if any(prefix in text for prefix in _VALIDATION):
        keys = [key for key in pairs if key.startswith(_VALIDATION)][:_MAX_VALIDATION_METRICS]
        if scores := {key[:200]: float(number[1]) for key in keys if (number := _NUMBER.match(pairs[key]))}:
            progress.validations.add({"step": step, **scores})
    if any(key.startswith(_TRAINING) for key in pairs):
        progress.steps.add({"step": step, **figures})
        progress.last_metric, progress.finished = last_metric, step == progress.total_steps
        if "save_seconds" in figures:
            progress.saved_step = step


def _oom_in(frames: str, prefix: str) -> Sign:
    """Return the sign of a GPU OOM in the pass whose batch settings begin with `prefix`."""
    fix = f"Halve {prefix}_micro_batch_size_per_gpu, or with dynamic batches {prefix}_max_token_len_per_gpu."
    return Sign("gpu-oom", fix, GPU_OOM, frames)


_ROLLOUT = "actor_rollout_ref.rollout"
_SIGNS = [
    Sign(
        "reward-function",
        "Mend the environment or what it calls, test it with `recipe try`, and resume.",
        r"TooManyFailuresError",
        takes_precedence=True,
    ),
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
    _oom_in(r"update_critic|compute_values", "critic.ppo"),
    _oom_in(r"update_actor|update_policy", "actor_rollout_ref.actor.ppo"),
    _oom_in(r"ref_log_prob", "actor_rollout_ref.ref.log_prob"),
    _oom_in(r"compute_(?:old_)?log_prob", f"{_ROLLOUT}.log_prob"),
    Sign("gpu-oom", f"Lower {_ROLLOUT}.gpu_memory_utilization.", GPU_OOM, r"/vllm/|/sglang/|wake_up"),
    Sign(
        "reward-function",
        "verl has no scorer for the rows' data_source. Name yours in reward.custom_reward_function.path.",
        r"NotImplementedError",
        r"default_compute_score|_select_rm_score_fn",
    ),
    Sign(
        "reward-function",
        FIX_REWARD,
        frames=r"(?m)/reward_(?:manager|score)/|in (?:get_custom_reward_fn|load_reward_manager)$",
    ),
    Sign("config", FIX_SETTING, r"Total available GPUs"),
    Sign(
        "config",
        FIX_SETTING,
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
]

FORMAT = LogFormat(
    step=_STEP,
    step_mark=b"step:",
    signs=_SIGNS,
    native_metrics=_NATIVE_METRICS,
    read_line=_read_line,
    progress_marks=(b"save_freq", b"Total training steps", b"global_step_", _FINISHED.encode()),
)
