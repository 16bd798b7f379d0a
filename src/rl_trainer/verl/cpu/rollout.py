"""The `cpu` rollout engine. It lives in the actor's process and shares the actor's weights."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from rl_trainer.verl.cpu import kernels
from rl_trainer.verl.cpu.generate import Request, generate, load, receive

Call = tuple[list[int], dict[str, Any]]
"""A prompt's tokens, and sampling parameters under vLLM's names."""

SAMPLING = ("temperature", "top_k", "top_p", "seed")
UNSUPPORTED = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "stop": None}
"""Parameters that would change the text, each with the value at which it does nothing."""


class Rollout(BaseRollout):
    in_this_process: ClassVar["Rollout"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        source = self.model_config
        self.model = load(source.local_path, trust_remote_code=source.trust_remote_code)
        self.base = {
            name: weight.data for name, weight in self.model.named_parameters(remove_duplicate=False)
        }
        self.step: int | None = None
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.end_tokens = {source.tokenizer.eos_token_id, *ends} - {None}
        Rollout.in_this_process = self

    async def resume(self, tags: list[str]) -> None:
        """Do nothing, since what was released comes back with the next weights."""

    async def release(self) -> None:
        sleep(None)

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Tensor]],
        *,
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = True,
        **_: Any,
    ) -> None:
        if peft_config and base_sync_done:
            self.merge_adapter(dict(weights), peft_config)
        else:
            for sent_name, weight in weights:
                name = sent_name.replace(".base_layer", "")
                if name in self.base:  # Buffers are sent too, and training leaves them as they are.
                    self.base[name] = self.model.get_parameter(name).data = weight.float()
        if base_sync_done:
            receive(self.model, self.config.dtype)
        self.step = global_steps

    def merge_adapter(self, adapter: dict[str, Tensor], config: dict[str, Any]) -> None:
        has_embedding = any(".lora_embedding" in name for name in adapter)
        if config.get("use_dora") or config.get("alpha_pattern") or has_embedding:
            raise ValueError(
                "The CPU rollout merges plain LoRA on linear layers. To have verl merge this adapter, "
                "set actor_rollout_ref.model.lora.merge=true."
            )
        for name, down in adapter.items():
            if ".lora_A." in name:
                up = adapter[name.replace(".lora_A.", ".lora_B.")]
                target = name.removeprefix("base_model.model.").replace(".lora_A.", ".")
                rank = len(down)
                scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
                merged = self.base[target].addmm(up.float(), down.float(), alpha=scale)
                self.model.get_parameter(target).data = merged

    def answer(self, calls: Sequence[Call]) -> list[TokenOutput]:
        requests = [self.request(*call) for call in calls]
        size = self.config.max_num_seqs
        batches = (requests[start : start + size] for start in range(0, len(requests), size))
        completions = [completion for batch in batches for completion in generate(self.model, batch)]
        versions = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self.step)
        return [
            TokenOutput(
                token_ids=completion.tokens,
                log_probs=completion.log_probs if parameters.get("logprobs") else None,
                stop_reason="completed",
                extra_fields=dict(versions),
            )
            for completion, (_, parameters) in zip(completions, calls, strict=True)
        ]

    def request(self, prompt: list[int], parameters: dict[str, Any]) -> Request:
        for name, neutral in UNSUPPORTED.items():
            if (parameters.get(name) or neutral) != neutral:
                raise ValueError(f"The CPU rollout has no `{name}`. Leave it out, or use a GPU target.")
        config = self.config
        # Earlier turns of a conversation count against the response's length.
        room = min(config.response_length, config.prompt_length + config.response_length - len(prompt))
        ends = set() if parameters.get("ignore_eos", config.ignore_eos) else self.end_tokens
        return Request(
            prompt=tuple(prompt),
            max_tokens=max(1, parameters.get("max_tokens") or parameters.get("max_new_tokens") or room),
            stop_tokens=frozenset(ends.union(parameters.get("stop_token_ids") or ())),
            **{name: parameters[name] for name in SAMPLING if name in parameters},
        )


def answer(_worker: Any, calls: Sequence[Call]) -> list[TokenOutput]:
    """Generate the calls' responses. This runs in the actor's worker, through Ray's `__ray_call__`."""
    return Rollout.in_this_process.answer(calls)


def sleep(_worker: Any) -> None:
    """Make room for training. The weights themselves are the actor's, and a KV cache lasts for one batch."""
    kernels.unpack(Rollout.in_this_process.model)


class Replica(RolloutReplica):
    """Has no server: its handle is the actor's worker."""

    async def launch_servers(self) -> None:
        self._server_handle = self.workers[0]
        self._server_address = f"cpu-{self.replica_rank}"

    async def sleep(self) -> None:
        await asyncio.gather(*(worker.__ray_call__.remote(sleep) for worker in self.workers))
