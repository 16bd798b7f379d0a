import shutil
import signal
from types import SimpleNamespace

import pytest

from rl_recipes.runs import causes, scan
from rl_recipes.runs.causes import Exit
from support import logs
from support.logs import ECHO, WORKER, traceback

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
FROM = "The above exception was the direct cause of the following exception:"
VLLM = "(vLLMHttpServer pid=7) (EngineCore_DP0 pid=8) ERROR 12-01 10:00:00 [core.py:900] "


@pytest.fixture
def find(tmp_path):
    def cause_of(*parts):
        log = logs.write(tmp_path / "log", *parts)
        cause = causes.first_error(log)
        if cause:
            assert cause.message in log.read_text().split("\n")[cause.line - 1]
        return cause

    return cause_of


@pytest.mark.parametrize(
    ("lines", "kind", "advice"),
    [
        (traceback(OOM, "update_actor"), "gpu-oom", "actor.ppo_micro_batch_size_per_gpu"),
        (traceback(OOM, "_update_critic"), "gpu-oom", "critic.ppo_micro_batch_size_per_gpu"),
        (traceback(OOM, "compute_ref_log_prob"), "gpu-oom", "ref.log_prob_micro_batch_size_per_gpu"),
        ([WORKER + OOM], "gpu-oom", "recipe fit"),
        (
            traceback("ValueError: No available memory for the cache blocks.", speaker=VLLM),
            "gpu-oom",
            "Raise",
        ),
        (
            traceback("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Used 20G of 15G hbm"),
            "tpu-oom",
            "chips",
        ),
        (
            traceback(
                "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."
            ),
            "host-oom",
            "host memory",
        ),
        (["slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."], "host-oom", "host memory"),
        (traceback("OSError: [Errno 28] No space left on device"), "checkpoint-write", "room"),
        (traceback("PermissionError: [Errno 13]", "_save_checkpoint"), "checkpoint-write", "written"),
        (traceback("KeyError: 'answer'", "compute_score"), "reward-function", "recipe try"),
        (
            traceback("mine.BadAnswer: no", "grade", file="/r/custom_reward.py"),
            "reward-function",
            "recipe try",
        ),
        (traceback("ConnectionError: judge is down", "compute_score"), "reward-function", "recipe try"),
        (["Could not override 'trainer.epochs'.", "To append, use +trainer.epochs=1"], "config", "setting"),
        (traceback("AssertionError: 7 and 2", "validate_config"), "config", "setting"),
        (traceback("requests.exceptions.ConnectionError: Max retries"), "network", "network"),
        (
            ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO PREEMPTION ***"],
            "preempted",
            "again",
        ),
        (traceback("omegaconf.errors.ConfigAttributeError: Missing key")[1:], "config", "setting"),
        (
            ["Cannot find primary config 'x'.", "", "Set the environment variable HYDRA_FULL_ERROR=1"],
            "config",
            "setting",
        ),
        (
            traceback("NotImplementedError: sequence_length=900 is larger than max_length=512"),
            "config",
            "Raise",
        ),
        (traceback("OSError: stale", "_write", file="/x/orbax/io.py"), "checkpoint-write", "written"),
        (traceback(f"tally.TooManyFailuresError: {OOM}"), "reward-function", "environment"),
        (traceback("divergence.DivergedError: nan", "_save_checkpoint"), "other", "learning rate"),
        (traceback("StopIteration"), "other", "Read"),
        (traceback("ZeroDivisionError: x", speaker="2026-01-01T10:00:00.123456789Z "), "other", "Read"),
        (traceback("ZeroDivisionError: x", speaker=" 3: [rank3]: "), "other", "Read"),
    ],
)
def test_an_error_is_found_with_its_kind_and_fix_ahead_of_its_echoes(find, lines, kind, advice):
    cause = find(logs.steps(2), lines, ECHO)
    assert (cause.kind, advice in cause.fix) == (kind, True)
    assert 2 < cause.line <= 2 + len(lines)


def test_an_echo_is_the_cause_only_when_it_is_alone(find):
    assert "OOM killer" in find(logs.steps(2), ECHO).fix


def test_an_error_that_a_step_follows_is_no_cause_nor_is_its_repeat(find):
    handled = traceback("TimeoutError: slow", "compute_score", speaker=WORKER)
    assert find(logs.step(1), handled, logs.step(2)) is None
    assert find(handled, "Step 2: reward 0.5000, loss 0.1") is None
    assert find(logs.step(1), handled, logs.step(2), handled) is None
    assert find(logs.step(1), handled, logs.step(2), handled, traceback(OOM)).kind == "gpu-oom"


@pytest.mark.parametrize(
    "lines",
    [
        ["Exception ignored in: <function Pool.__del__>", *traceback("OSError: [Errno 9]")],
        ["WARNING:2026-01-01:retrying", *traceback("ConnectionError: refused")],
        [f"{WORKER}ValueError: the model wrote this", "# to avoid CUDA out of memory, lower the batch"],
    ],
)
def test_what_was_only_logged_is_no_cause(find, lines):
    assert find(logs.steps(2), lines) is None


def test_the_drivers_error_outranks_a_workers_earlier_complaint(find):
    optional = traceback("ModuleNotFoundError: No module named 'apex'", speaker=WORKER)
    assert find(optional, traceback("KeyError: 'uid'")).message == "KeyError: 'uid'"


def test_a_workers_decisive_error_outranks_what_the_driver_makes_of_it(find):
    reward = traceback("ValueError: bad", "compute_score", speaker=WORKER)
    assert find(reward, traceback("AssertionError: empty batch")).kind == "reward-function"


def test_interleaved_tracebacks_keep_their_own_frames(find):
    ours, theirs = (
        traceback("KeyError: 1", speaker=WORKER),
        traceback("", "compute_score", speaker="(A pid=9) "),
    )
    cause = find(*(line for pair in zip(ours, theirs, strict=True) for line in pair))
    assert (cause.kind, cause.line) == ("other", 7)


def test_a_chain_gives_its_root_with_the_kind_of_its_wrapper(find):
    cause = find(traceback("OSError: stale"), "", FROM, "", traceback("RuntimeError: x", "save_checkpoint"))
    assert (cause.message, cause.kind) == ("OSError: stale", "checkpoint-write")


@pytest.mark.parametrize("padding", range(0, 200, 23))
def test_a_traceback_is_read_whole_across_a_block_boundary(find, padding):
    cause = find("x" * (scan.BLOCK_BYTES - padding), traceback("mine.Bad: no", "compute_score"))
    assert (cause.kind, cause.line) == ("reward-function", 5)


def test_an_attempt_is_judged_by_its_own_part_of_the_log(tmp_path):
    offset = logs.write(tmp_path / "log", traceback(OOM)).stat().st_size
    log = logs.write(tmp_path / "log", traceback(OOM), traceback("KeyError: 2"))
    cause = causes.explain(log, offset, Exit(1))
    assert (cause.message, cause.line) == ("KeyError: 2", 8)


@pytest.mark.parametrize(
    ("ended", "free", "kind", "words"),
    [
        (Exit(-signal.SIGKILL), 2**40, "preempted", "SIGKILL"),
        (Exit(-signal.SIGKILL, oom_killed=True), 2**40, "host-oom", "kernel"),
        (Exit(-signal.SIGKILL), 0, "checkpoint-write", "full"),
        (Exit(-signal.SIGSEGV), 2**40, "other", "SIGSEGV"),
        (Exit(3), 2**40, "other", "3"),
    ],
)
def test_with_nothing_in_the_log_the_exit_and_the_disk_tell(tmp_path, monkeypatch, ended, free, kind, words):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    cause = causes.explain(logs.write(tmp_path / "log", logs.steps(2)), 0, ended)
    assert (cause.kind, words in cause.message) == (kind, True)
