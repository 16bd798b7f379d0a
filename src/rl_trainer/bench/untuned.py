"""Takes the place of `rl_trainer.verl.plugin`: all that verl needs on a CPU, and none of the tuning.

Linear layers use torch's own kernels, and responses come from `transformers.generate`. verl's trainer,
router, agent worker and reward worker are Ray actors, which start and poll at verl's own pace. The patches
that keep a run correct, quiet and on loopback stay.
"""

from importlib import import_module
from typing import Any

from rl_trainer import patching
from rl_trainer.verl import patches
from rl_trainer.verl.patches import trainer

ROLLOUT = "rl_trainer.bench.untuned_rollout"
TUNING = [patch.change for patch in patches.ON_CPU if patch.effect == "speed"]


def register_stock_rollout(base: Any) -> None:
    base._ROLLOUT_REGISTRY["cpu", "async"] = f"{ROLLOUT}.Rollout"


def register_served_replica(replica: Any) -> None:
    replica.RolloutReplicaRegistry.register("cpu", lambda: import_module(ROLLOUT).Replica)


patches.install(without=[*TUNING, trainer.shorten_poll_interval])
patching.install(
    [
        patching.Patch(register_stock_rollout, "verl.workers.rollout.base", "speed"),
        patching.Patch(register_served_replica, "verl.workers.rollout.replica", "speed"),
    ]
)
