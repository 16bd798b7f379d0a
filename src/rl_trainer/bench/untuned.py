"""Takes the place of `rl_trainer.verl.plugin`: all that verl needs on a CPU, and none of the tuning.

Linear layers use torch's own kernels, and responses come from `transformers.generate`. verl's trainer,
router, agent worker and reward worker are Ray actors, which start and poll at verl's own pace. The patches
that keep a run correct, quiet and on loopback stay.
"""

import gc
import importlib
from typing import Any

from rl_trainer.verl import patches

ROLLOUT = "rl_trainer.bench.untuned_rollout"
TUNING = (
    patches.prompt_polling,
    patches.no_router,
    patches.no_reward_workers,
    patches.queue_starts_meanwhile,
    patches.trainer_in_the_driver,
)


def stock_kernels(kernels: Any) -> None:
    kernels.use_onednn = lambda model: model


def stock_rollout(base: Any) -> None:
    base._ROLLOUT_REGISTRY["cpu", "async"] = f"{ROLLOUT}.Rollout"


def served_replica(replica: Any) -> None:
    replica.RolloutReplicaRegistry.register("cpu", lambda: importlib.import_module(ROLLOUT).Replica)


patches.EVERYWHERE = tuple(each for each in patches.EVERYWHERE if each[1] not in TUNING)
patches.ON_CPU = tuple(each for each in patches.ON_CPU if each[1] not in TUNING)
importlib.import_module("rl_trainer.verl.plugin")
gc.unfreeze()
patches.install(
    [
        ("rl_trainer.verl.cpu.kernels", stock_kernels),
        ("verl.workers.rollout.base", stock_rollout),
        ("verl.workers.rollout.replica", served_replica),
    ]
)
