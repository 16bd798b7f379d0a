"""What a policy talks to. The runner imports this too, so it needs only the standard library."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_type_hints
from weakref import WeakKeyDictionary

T = TypeVar("T")

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, asyncio.Semaphore]] = WeakKeyDictionary()


def setting(default: T, **keywords: Any) -> T:
    """Return a field with JSON Schema keywords for `recipe check`, as in `setting(8, minimum=1)`."""
    return field(default=default, metadata=keywords)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys under `environment`. An environment adds its own in a subclass; a dataclass is a section."""

    max_turns: int = setting(8, minimum=1)
    turn_tokens: int = setting(256, minimum=1)
    """The most that the policy may say in one turn."""
    concurrency: int = setting(256, minimum=1)
    """Episodes that are open at once, in the whole run."""
    timeout_s: float = setting(900.0, exclusiveMinimum=0)
    """For each call of the environment. One that takes longer is a failure."""
    max_failure_rate: float = setting(0.25, minimum=0, exclusiveMaximum=1)
    """The run stops when more than this share of a batch's episodes fail."""
    secrets: Collection[str] = ()
    """Names of the variables that the environment reads."""
    workers: int = setting(1, minimum=1)
    """The processes that play episodes. The runner sets it."""

    def slots(self, name: str, total: int) -> asyncio.Semaphore:
        """Return this process's share of `total` slots, which all its episodes contend for."""
        named = _slots.setdefault(asyncio.get_running_loop(), {})
        return named.setdefault(name, asyncio.Semaphore(max(1, total // self.workers)))

    def too_few(self, key: str, total: int) -> Iterator["Mistake"]:
        if total < self.workers:
            message = f"{self.workers} agent workers share these {total}, and each needs one."
            yield Mistake(key, message, "Raise it, or lower actor_rollout_ref.rollout.agent.num_workers.")


def build(kind: type[T], tree: Mapping[str, Any]) -> T:
    """Build settings of this `kind` from a mapping that `recipe check` has accepted."""
    hints = get_type_hints(kind)

    def value(name: str) -> Any:
        hint = hints[name]
        return build(hint, tree[name]) if isinstance(hint, type) and is_dataclass(hint) else tree[name]

    return kind(**{name: value(name) for name in tree})


@dataclass(frozen=True)
class Mistake:
    key: str
    """Within `environment`."""
    message: str
    fix: str
    file: Path | None = None
    """If the mistake is in a file."""
    is_warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Context:
    """What `Environment.check` may ask about the job."""

    packages: Collection[str]
    """Of the image."""
    secrets: Collection[str]
    task_folders: Collection[Path]
    """If the data is a folder of Harbor tasks."""


class Environment(ABC):
    """One episode: `reset`, a `step` for each of the policy's turns, `score`, and always `close`.

    Whatever the policy does wrong belongs in an observation or in the score. An exception means that the
    environment itself failed: the episode is counted, and left out of the update.
    """

    Settings: ClassVar[type[Settings]] = Settings

    def __init__(self, settings: Any, ground_truth: Any, extra_info: Mapping[str, Any]) -> None:
        self.settings = settings
        self.ground_truth = ground_truth
        self.extra_info = extra_info

    @classmethod
    def check(cls, settings: Any, context: Context) -> Iterator[Mistake]:
        """Yield the mistakes in the settings. `recipe check` calls this, without the image's packages."""
        yield from ()

    async def reset(self) -> str | None:
        """Start the episode. Any text that is returned is added to the prompt's last message."""
        return None

    @abstractmethod
    async def step(self, action: str) -> str | None:
        """Take the policy's turn, and return the next user message, or None to end the episode."""

    @abstractmethod
    async def score(self) -> float | Mapping[str, float]:
        """Return the reward, or a mapping with it under `score`, even if a limit ended the episode."""

    async def close(self) -> None:
        """Release what the episode holds. This is called once, even if `reset` raised."""
        return
