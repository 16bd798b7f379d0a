"""One policy against one environment, from `reset` to `close`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from rl_trainer.verl.agents.conversation import Conversation, Message
from rl_trainer.verl.agents.environment import Environment, Settings

Policy = Callable[[list[int], int], Awaitable[tuple[Sequence[int], Sequence[float] | None]]]
"""From all the tokens so far and the most that it may add, to the sampled tokens and their log-probs."""
Ending = Literal["environment", "turn limit", "token limit"]

_CAUSE_CHARACTERS = 500

logger = logging.getLogger(__name__)


class EpisodeFailure(Exception):
    """The environment failed. The message is one line that says where and why."""


@dataclass(frozen=True)
class Episode:
    conversation: Conversation
    ending: Ending
    figures: dict[str, float]
    """`score`, and whatever else the environment measured."""


class GuardedEnvironment:
    """An environment whose every call has a time limit, and fails in one way."""

    def __init__(self, environment: Environment, settings: Settings) -> None:
        self.environment, self.settings = environment, settings

    async def reset(self) -> str | None:
        async with _guard("reset", self.settings):
            return _text(await self.environment.reset())

    async def step(self, action: str) -> str | None:
        async with _guard("step", self.settings):
            return _text(await self.environment.step(action))

    async def score(self) -> dict[str, float]:
        async with _guard("score", self.settings):
            result = await self.environment.score()
            figures = result if isinstance(result, Mapping) else {"score": result}
            are_numbers = all(isinstance(each, SupportsFloat) for each in figures.values())
            if "score" not in figures or not are_numbers:
                raise ValueError(f"{result!r} is not a number, or a mapping of numbers with a 'score'")
            return {name: float(value) for name, value in figures.items()}


@asynccontextmanager
async def opened(
    kind: type[Environment], settings: Settings, ground_truth: Any, extra_info: Mapping[str, Any]
) -> AsyncIterator[GuardedEnvironment]:
    async with _guard("__init__", settings):
        environment = kind(settings, ground_truth, extra_info)
    try:
        yield GuardedEnvironment(environment, settings)
    except BaseException:
        try:
            async with _guard("close", settings):
                await environment.close()
        except EpisodeFailure as failure:  # It must not hide the first one.
            logger.warning("%s", failure)
        raise
    async with _guard("close", settings):
        await environment.close()


async def play(
    environment: GuardedEnvironment,
    policy: Policy,
    prompt: Sequence[Message],
    converse: Callable[[list[Message]], Conversation],
    *,
    prompt_tokens: int,
    response_tokens: int,
) -> Episode:
    """Play one episode to its end. An error of the policy's engine is not an `EpisodeFailure`."""
    settings, messages = environment.settings, [dict(message) for message in prompt]
    if first := await environment.reset():
        messages[-1]["content"] += f"\n\n{first}"
    conversation = converse(messages)
    if len(conversation.prompt) > prompt_tokens:
        length = len(conversation.prompt)
        raise EpisodeFailure(f"reset: the prompt has {length} tokens, and the limit is {prompt_tokens}")

    async def converse_to_the_end() -> Ending:
        for turn in range(1, settings.max_turns + 1):
            room = min(settings.turn_tokens, response_tokens - len(conversation.response))
            tokens, log_probs = await policy(conversation.prompt + conversation.response, room)
            observation = await environment.step(conversation.add_sampled(tokens, log_probs))
            if observation is None:
                return "environment"
            if turn < settings.max_turns and not conversation.add_observation(observation, response_tokens):
                return "token limit"
        return "turn limit"

    ending = await converse_to_the_end()
    return Episode(conversation, ending, await environment.score())


@asynccontextmanager
async def _guard(call: str, settings: Settings) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(settings.timeout_s) as limit:
            yield
    except (Exception, SystemExit) as error:
        timed_out = f"it took over {settings.timeout_s:g} s (environment.timeout_s)"
        reason = timed_out if limit.expired() else f"{type(error).__name__}: {error}"
        raise EpisodeFailure(" ".join(f"{call}: {reason}".split())[:_CAUSE_CHARACTERS]) from error


def _text(observation: object) -> str | None:
    if observation is None:
        return None
    if not isinstance(observation, str):
        raise TypeError(f"an observation is text or None, not {observation!r}")
    return observation.encode(errors="replace").decode()  # A tokenizer refuses half of a surrogate pair.
