"""The task's `Environment` as a verl agent loop."""

import functools
import importlib
import logging
import math
import time
import traceback
from contextlib import nullcontext
from typing import Any
from uuid import uuid4

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from rl_trainer import rewards
from rl_trainer.verl.agents import environment, episode
from rl_trainer.verl.agents.conversation import Conversation

logger = logging.getLogger(__name__)
# For each episode, verl makes a token builder that `Conversation` replaces, and logs three lines about it.
logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").setLevel(logging.ERROR)

_logged_failure_sites: set[tuple[str, int | None]] = set()


class EnvironmentLoop(AgentLoopBase):
    """verl makes one for each episode. `sampler` reads the `episode` among its output's extra fields."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kind = importlib.import_module("task").Environment
        tree = OmegaConf.to_container(self.config.environment, resolve=True)
        self.settings = environment.build(self.kind.Settings, tree)
        self.request_id = uuid4().hex  # One for all turns, so that they reach the replica with their prefix.
        self.versions: list[int] = []
        self.generating_s = 0.0

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        slots = self.settings.slots("episodes", self.settings.concurrency)
        # The CPU rollout waits for every episode before it generates, unless it is told of the idle ones.
        with getattr(self.server_manager, "idle", nullcontext)() if slots.locked() else nullcontext():
            await slots.acquire()
        try:
            played = await self.play(sampling_params, row)
            rewards.require_finite(played.figures["score"], row)
            return self.output(played, sampling_params)
        except episode.EpisodeFailure as failure:
            return self.failure_output(failure)
        finally:
            slots.release()

    async def play(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> episode.Episode:
        truth, extra_info = row["reward_model"]["ground_truth"], row.get("extra_info") or {}
        async with episode.opened(self.kind, self.settings, truth, extra_info) as opened:
            return await episode.play(
                opened,
                functools.partial(self.generate, sampling_params),
                row["raw_prompt"],
                lambda messages: Conversation(self.tokenizer, messages, self.apply_chat_template_kwargs),
                prompt_tokens=self.rollout_config.prompt_length,
                response_tokens=self.rollout_config.response_length,
            )

    async def generate(
        self, sampling_params: dict[str, Any], tokens: list[int], max_tokens: int
    ) -> tuple[list[int], list[float] | None]:
        started = time.monotonic()
        output = await self.server_manager.generate(
            request_id=self.request_id,
            prompt_ids=tokens,
            sampling_params={**sampling_params, "max_tokens": max_tokens},
        )
        self.generating_s += time.monotonic() - started
        if not output.token_ids:
            raise RuntimeError(f"The rollout engine sampled no token: {output.stop_reason}.")
        self.versions.append(output.extra_fields.get("global_steps") or 0)
        return output.token_ids, output.log_probs

    def output(self, played: episode.Episode, sampling_params: dict[str, Any]) -> AgentLoopOutput:
        conversation = played.conversation
        return AgentLoopOutput(
            prompt_ids=conversation.prompt,
            response_ids=conversation.response,
            response_mask=conversation.mask,
            response_logprobs=conversation.log_probs if sampling_params.get("logprobs") else None,
            reward_score=played.figures["score"],
            num_turns=len(conversation.messages) - len(conversation.opening) + 1,
            metrics={"generate_sequences": self.generating_s},
            extra_fields={
                "min_global_steps": min(self.versions),
                "max_global_steps": max(self.versions),
                "reward_extra_info": played.figures,
                "episode": {
                    "ending": played.ending,
                    "figures": played.figures,
                    "turns": len(self.versions),
                    "sampled_tokens": sum(conversation.mask),
                    "messages": conversation.messages,
                },
            },
        )

    def failure_output(self, failure: episode.EpisodeFailure) -> AgentLoopOutput:
        """Return an output that carries the failure to the sampler. Its NaN reward shows if it is used."""
        frames = traceback.extract_tb((failure.__cause__ or failure).__traceback__)
        if (place := (frames[-1].filename, frames[-1].lineno)) not in _logged_failure_sites:
            _logged_failure_sites.add(place)
            logger.warning("An episode failed, and is left out.", exc_info=failure.__cause__ or failure)
        end = [self.tokenizer.eos_token_id]
        return AgentLoopOutput(
            prompt_ids=end,
            response_ids=end,
            response_mask=[0],
            reward_score=math.nan,
            metrics={},
            extra_fields={"reward_extra_info": {}, "episode": {"failure": str(failure)}},
        )
