"""The two inference workers: the rollout that samples, and the reference that scores."""

import dataclasses
import time
from typing import Any

import jax
from flax import nnx
from tunix.common import configs
from tunix.rl import common
from tunix.rl.inference.inference_worker import InferenceWorker
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

from rl_trainer.tunix import Hparams
from rl_trainer.tunix.tokenizer import Tokenizer


def cache_size(hparams: Hparams) -> int:
    settings = hparams["rollout_config"]
    return settings["kv_cache_size"] or settings["max_prompt_length"] + settings["max_tokens_to_generate"]


@dataclasses.dataclass
class Usage:
    """What the rollout has done since the step began."""

    calls: int = 0
    seconds: float = 0.0
    responses: int = 0
    tokens: int = 0


class Rollout(VanillaRollout):
    """Tunix's sampler with a fresh key for every call.

    Upstream starts every call from the same key, so each step and each micro-batch would draw the same
    noise. Here the key depends on the seed, the step and the call within the step, and on nothing else,
    so a resumed run draws what an unbroken one would have.
    """

    def __init__(self, actor: Any, tokenizer: Tokenizer, hparams: Hparams) -> None:
        shape = actor.config
        cache = configs.CacheConfig(
            cache_size=cache_size(hparams),
            num_layers=shape.num_layers,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
        )
        super().__init__(actor, tokenizer, cache)
        self.begin(step=1)

    def begin(self, step: int) -> None:
        self.step = step
        self.usage = Usage()

    def generate(self, prompts: list[str], rollout_config: Any, **kwargs: Any) -> Any:
        key = jax.random.PRNGKey(rollout_config.seed)
        key = jax.random.fold_in(jax.random.fold_in(key, self.step), self.usage.calls)
        started = time.monotonic()
        output = super().generate(prompts, dataclasses.replace(rollout_config, seed=key), **kwargs)
        self.usage.calls += 1
        self.usage.seconds += time.monotonic() - started
        self.usage.responses += len(output.tokens)
        self.usage.tokens += sum(map(len, output.tokens))
        return output


class Reference(InferenceWorker):
    """Tunix's reference worker, made to honour `compute_logps_chunk_size`.

    Upstream chunks only the actor's logits. The reference's are as large: 1 GiB for 1,024 Gemma tokens.
    """

    def __init__(self, model: Any, hparams: Hparams) -> None:
        super().__init__({"reference": model})
        self.graph, self.state = nnx.split(model)
        self.chunk_size = hparams["rl_training_config"]["compute_logps_chunk_size"]

    def get_ref_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array, pad_id: int, eos_id: int, **kwargs: Any
    ) -> Any:
        return common.compute_per_token_logps(
            self.graph,
            self.state,
            prompt_tokens,
            completion_tokens,
            pad_id=pad_id,
            eos_id=eos_id,
            stop_gradient=True,
            chunk_size=self.chunk_size,
            **kwargs,
        )
