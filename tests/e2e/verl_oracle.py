"""Asks the real Hydra and verl. Runs inside an image: a JSON list in, a JSON list of answers out."""

import contextlib
import json
import sys
import warnings

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf, open_dict


def validate(overrides):
    """What verl's entry point checks, then the dataclasses that its workers build."""
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    validate_config(config, need_reference_policy(config), need_critic(config))
    values = OmegaConf.to_container(config, resolve=True)

    workers = config.actor_rollout_ref
    for section in (workers.model, workers.rollout, config.algorithm, config.distillation):
        omega_conf_to_dataclass(section)
    if need_reference_policy(config) and not workers.model.lora_rank:
        # verl's worker renames these, as the reference model has the actor's dataclass.
        with open_dict(workers.ref) as ref:
            ref.use_dynamic_bsz = ref.pop("log_prob_use_dynamic_bsz")
            for name in ("micro_batch_size", "micro_batch_size_per_gpu", "max_token_len_per_gpu"):
                ref[f"ppo_{name}"] = ref.pop(f"log_prob_{name}")
        omega_conf_to_dataclass(ref)
    return values


def answer(overrides):
    try:
        return {"value": validate(overrides)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        answers = [answer(overrides) for overrides in json.load(sys.stdin)]
    json.dump(answers, sys.stdout)
