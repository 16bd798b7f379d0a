"""`recipe status` on whole console logs that end in the ways that public verl runs have ended."""

import pytest

from support import logs
from support.logs import ECHO, RUNNER, WORKER, step, steps, traceback

SUMS, PROOFS = "val-core/sums/reward/mean@1", "val-core/proofs/reward/mean@1"
START = ["INFO worker.py:1888 -- Started a local Ray instance.", f"{RUNNER}Size of train dataloader: 12"]

FINISHED_THEN_NOISE = [
    steps(4),
    steps(11, 9),  # Whoever shared the log cut its middle out.
    step(12, reward=0.875, **{SUMS: 0.75, PROOFS: 0.5}),
    f"{RUNNER}Final validation metrics: {{'{SUMS}': 0.75}}",
    ECHO[0],
]
CUT_OFF_WHILE_SAVING = [
    steps(6),
    step(7, reward=0.625, **{SUMS: 0.25}),
    f"{WORKER}wandb: WARNING Network error (HTTP 502 Bad Gateway), entering retry loop.",
    "Training Progress:  58%|#####8    | 7/12 [01:10<00:50, 10.0s/it]",
    f"{RUNNER}local_global_step_folder: checkpoints/global_step_8",
]
TPU_TOO_SMALL = traceback(
    "RuntimeError: Bad StatusOr access: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. "
    "Ran out of memory in memory space hbm. Used 41.50G of 15.75G hbm.",
    "update_actor",
)
NO_SCORER = traceback("NotImplementedError", "fit", "_validate", "_default_compute_score")


@pytest.mark.parametrize(
    ("lines", "health", "cause", "count", "last_step", "reward", "validation"),
    [
        (FINISHED_THEN_NOISE, "healthy", None, 8, 12, 0.875, {SUMS: 0.75, PROOFS: 0.5}),
        (CUT_OFF_WHILE_SAVING, "healthy", None, 7, 7, 0.625, {SUMS: 0.25}),
        (TPU_TOO_SMALL, "failed", "tpu-oom", 0, None, None, None),
        (NO_SCORER, "failed", "reward-function", 0, None, None, None),
    ],
    ids=["finished", "cut off", "TPU too small", "no scorer"],
)
def test_a_log_is_read_to_its_true_end(
    cli, tmp_path, lines, health, cause, count, last_step, reward, validation
):
    found = cli("status", logs.write(tmp_path / "verl.log", START, *lines), "--json").json
    assert (found["health"], found["cause"] and found["cause"]["kind"]) == (health, cause)
    assert (found["steps"], found["last_step"]) == (count, last_step)
    assert (found["last_reward"], found["last_validation"]) == (reward, validation)
