"""Every change that the plugin makes to the internals of verl, Ray and vLLM.

Each function's docstring gives its reason, and docs/upgrading.md lists them all. Patches to one module are
applied in the order of these tables, so a later one wraps an earlier one.
"""

import os
from collections.abc import Callable, Collection
from typing import Any

from rl_trainer import patching
from rl_trainer.patching import Patch
from rl_trainer.verl.patches import cpu, guards, models, network, trainer, vllm

FSDP = "verl.workers.engine.fsdp.transformer_impl"
TRAINER = "verl.trainer.ppo.v1.trainer_base"
REPLAY = "verl.trainer.ppo.v1.replay_buffer"
REWARD = "verl.experimental.reward_loop.reward_loop"

RAY_HEAD = (
    Patch(network.skip_metadata_probe, "ray._private.node", "privacy"),
    Patch(network.skip_autoscaler, "ray._private.node", "privacy"),
)
EVERYWHERE = (
    *RAY_HEAD,
    Patch(network.keep_token_out_of_home, "ray._private.worker", "privacy"),
    Patch(network.randomize_job_id, "ray._private.state", "safety"),
    Patch(network.rendezvous_in_a_file, "verl.utils.distributed", "privacy"),
    Patch(models.load_critic_without_flash_attn, "verl.utils.model", "support"),
    Patch(models.seed_new_weights, FSDP, "results"),
    Patch(models.use_packed_attention, FSDP, "results"),
    Patch(models.use_chunked_head, FSDP, "results"),
    Patch(models.take_log_probs_in_blocks, FSDP, "results"),
    Patch(trainer.order_batches_by_prompt, REPLAY, "results"),
    Patch(trainer.shorten_poll_interval, REPLAY, "metrics"),
    Patch(trainer.record_metrics, "verl.utils.tracking", "metrics"),
    Patch(trainer.record_samples, TRAINER, "metrics"),
    Patch(guards.keep_row_types, "verl.utils.dataset.rl_dataset", "results"),
    Patch(guards.keep_rollout_errors, "verl.experimental.agent_loop.agent_loop", "safety"),
    Patch(guards.fail_on_rollout_errors, REPLAY, "safety"),
    Patch(guards.require_finite_rewards, REWARD, "safety"),
    Patch(guards.keep_last_sound_checkpoint, FSDP, "safety"),
    Patch(vllm.rendezvous_replica_in_a_file, "vllm.v1.worker.gpu_worker", "privacy"),
    Patch(vllm.fail_on_weight_sync_errors, "verl.workers.rollout.vllm_rollout.vllm_rollout", "safety"),
)
ON_CPU = (
    Patch(cpu.register_platform, "verl.plugin.platform.platform_manager", "support"),
    Patch(cpu.register_engines, FSDP, "support"),
    Patch(cpu.register_replica, "verl.workers.rollout.replica", "support"),
    Patch(cpu.register_rollout, "verl.workers.rollout.base", "support"),
    Patch(cpu.use_onednn, FSDP, "speed"),
    Patch(cpu.skip_router, "verl.workers.rollout.router", "speed"),
    Patch(cpu.skip_reward_workers, REWARD, "speed"),
    Patch(cpu.run_trainer_in_driver, "ray.actor", "speed"),
    Patch(cpu.start_queue_in_background, TRAINER, "speed"),
)


def install(without: Collection[Callable[[Any], None]] = ()) -> None:
    """Install the patches for this process's platform. Only `ci/gpu` leaves any out, to compare."""
    chosen = EVERYWHERE + (ON_CPU if os.environ.get("VERL_PLATFORM") == "cpu" else ())
    patching.install(patch for patch in chosen if patch.change not in without)
