"""What the `cpu` target of verl-gsm8k-ppo must do, on its generated problems and on the real ones."""

import json

from rl_trainer.checkpoints import CheckpointFolder
from support import ROOT, real


def assert_trained_both_models_within_9_gib(run):
    steps = real.series(run)
    assert len(steps) >= 3
    assert all(step["reward_min"] < step["reward_max"] for step in steps)
    assert {"reward", "strict", "lenient"} <= set(real.series(run, "validation")[-1])
    (attempt,) = json.loads((run / "run.json").read_text())["attempts"]
    assert 0 < attempt["peak_host_memory_gib"] <= 9
    weights = (run / "inputs" / "model", CheckpointFolder.of("verl", run).latest())
    changed = real.inside("verl-cpu@v1", ROOT / "tests/trainer/verl/changed_weights.py", *weights)
    assert json.loads(changed) == {"actor": 1, "critic": 1}
