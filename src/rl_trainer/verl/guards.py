"""The patches that keep verl from training on misread rows or on a NaN, and from saving a ruined model.

They are installed and tested as those in `patches` are.
"""

import functools
import json
import math
from types import SimpleNamespace
from typing import Any

from rl_trainer import divergence, rewards
from rl_trainer.verl.patches import FSDP, Patch, around


def rows_keep_their_types(rl_dataset: Any) -> None:
    """`datasets` guesses a type for each column of a JSON file: a date becomes a datetime, and "4" a 4.

    It also parses JSON cells with a reader that rounds floats and refuses long integers.
    """
    from datasets.features import features

    from rl_trainer.verl import rows

    features.ujson_loads = json.loads
    rl_dataset.datasets = SimpleNamespace(**vars(rl_dataset.datasets) | {"load_dataset": rows.load_dataset})


def stop_at_a_reward_that_is_not_finite(reward_loop: Any) -> None:
    """One NaN makes every advantage of its group, or of its batch, a NaN."""
    compute = reward_loop.RewardLoopWorker.compute_score

    @functools.wraps(compute)
    async def checked(self: Any, data: Any) -> Any:
        result = await compute(self, data)
        row = {name: column[-1] for name, column in data.non_tensor_batch.items()}
        rewards.require_finite(result["reward_score"], row)
        return result

    reward_loop.RewardLoopWorker.compute_score = checked


def keep_the_last_sound_checkpoint(fsdp: Any) -> None:
    """verl saves whatever the weights have become, and deletes older checkpoints to make room for them."""
    latest = SimpleNamespace(overflowed=False, was_saved=False)  # For the actor and the critic together.

    @around(fsdp.FSDPEngine, "optimizer_step")
    def step(original: Any, self: Any) -> Any:
        norm = original(self)
        latest.overflowed = (latest.overflowed and not latest.was_saved) or not math.isfinite(norm)
        latest.was_saved = False
        return norm

    @around(fsdp.FSDPEngine, "save_checkpoint")
    def save(
        original: Any,
        self: Any,
        local_path: str,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
        **options: Any,
    ) -> None:
        if not _all_finite(self.module):
            raise divergence.refuse_to_save(global_step)
        original(
            self,
            local_path,
            hdfs_path,
            global_step,
            None if latest.overflowed else max_ckpt_to_keep,
            **options,
        )
        latest.was_saved = True


def _all_finite(module: Any) -> bool:
    """The same answer on every rank, so that none is left waiting for the others."""
    import torch
    from torch.distributed.tensor import DTensor

    trained = (each.detach() for each in module.parameters() if each.requires_grad)
    shards = (each.to_local() if isinstance(each, DTensor) else each for each in trained)
    ruined = torch.tensor(sum(not shard.isfinite().all() for shard in shards))
    torch.distributed.all_reduce(ruined)
    return not ruined


GUARDS: tuple[Patch, ...] = (
    ("verl.utils.dataset.rl_dataset", rows_keep_their_types),
    ("verl.experimental.reward_loop.reward_loop", stop_at_a_reward_that_is_not_finite),
    (FSDP, keep_the_last_sound_checkpoint),
)
