"""Builds Tunix's GRPOLearner from the hyperparameters.

Nothing here reads an array's values or a file, so it also runs under `nnx.eval_shape`, on any mesh.
"""

from collections.abc import Callable
from typing import Any

import optax
from jax.sharding import Mesh
from tunix.common import configs
from tunix.common.datatypes import Mode, Role
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.sft import metrics_logger

from rl_trainer.tunix import Hparams, patches
from rl_trainer.tunix.tokenizer import Tokenizer
from rl_trainer.tunix.workers import Reference, Rollout, cache_size


def build_learner(
    actor: Any,
    reference: Any,
    tokenizer: Tokenizer,
    reward: Callable[..., list[float]],
    hparams: Hparams,
    mesh: Mesh,
) -> Any:
    """Its `rl_engine` holds the three workers: `actor_trainer`, `rollout` and `inference_worker`."""
    engine = patches.Engine(
        actor=actor,
        reference=reference,
        tokenizer=tokenizer,
        rollout=Rollout(actor, tokenizer, hparams),
        inference_worker=Reference(reference, hparams),
        cluster_config=configs.ClusterConfig(
            role_to_mesh=dict.fromkeys([Role.ACTOR, Role.REFERENCE, Role.ROLLOUT], mesh),
            training_config=training_config(hparams),
            rollout_config=rollout_configs(hparams, tokenizer),
        ),
    )
    return GRPOLearner(engine, GRPOConfig(**hparams["grpo_config"]), reward)


def training_config(hparams: Hparams) -> Any:
    settings = dict(hparams["rl_training_config"])
    del settings["actor_optimizer_config"], settings["checkpointing_options"]
    # Our step is one batch of rollouts. Tunix counts updates, and makes `num_iterations` of them per batch.
    settings["max_steps"] *= hparams["grpo_config"]["num_iterations"]
    settings["metrics_logging_options"] = _tensorboard(settings["metrics_logging_options"])
    return configs.RLTrainingConfig(
        **settings, actor_optimizer=build_optimizer(hparams), mini_batch_size=hparams["batch_size"]
    )


def _tensorboard(options: Hparams | None) -> Any:
    """TensorBoard alone: Tunix's default backends also start Weights & Biases."""
    if options is None:
        return None
    backends = {"custom_backend": [lambda: metrics_logger.TensorboardBackend(**options)]}
    return metrics_logger.MetricsLoggerOptions(**options, backend_kwargs=backends)


def rollout_configs(hparams: Hparams, tokenizer: Tokenizer) -> dict[Any, Any]:
    settings = hparams["rollout_config"] | {
        "eos_tokens": list(tokenizer.end_ids),
        "kv_cache_size": cache_size(hparams),
    }
    # A second update on the same batch clips against the probabilities with which it was sampled.
    reused = hparams["grpo_config"]["num_iterations"] > 1
    return {
        Mode.TRAIN: configs.RolloutConfig(**settings, return_logprobs=reused),
        Mode.EVAL: configs.RolloutConfig(**settings | {"top_p": None}),  # No top_p means greedy.
    }


def build_optimizer(hparams: Hparams) -> Any:
    settings = hparams["rl_training_config"]["actor_optimizer_config"]
    adamw = optax.adamw(
        learning_rate(hparams), **{name: settings[name] for name in ("b1", "b2", "eps", "weight_decay")}
    )
    if settings["max_grad_norm"] is None:
        return adamw
    return optax.chain(optax.clip_by_global_norm(settings["max_grad_norm"]), adamw)


def learning_rate(hparams: Hparams) -> Callable[[Any], Any]:
    """The rate as a function of the number of updates already made."""
    settings = hparams["rl_training_config"]["actor_optimizer_config"]
    updates = hparams["rl_training_config"]["max_steps"] * hparams["grpo_config"]["num_iterations"]
    peak, warmup = settings["learning_rate"], int(settings["warmup_ratio"] * updates)
    after_warmup = {
        "constant_schedule": optax.constant_schedule(peak),
        "warmup_cosine_decay_schedule": optax.cosine_decay_schedule(peak, updates - warmup),
    }[settings["schedule_type"]]
    schedule: Callable[[Any], Any] = optax.join_schedules(
        [optax.linear_schedule(0.0, peak, warmup), after_warmup], [warmup]
    )
    return schedule
