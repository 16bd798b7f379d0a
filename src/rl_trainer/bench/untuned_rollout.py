"""The untuned plugin's rollout: a Ray actor that gathers requests, and `transformers.generate` behind it."""

import asyncio
from typing import Any

import ray

from rl_trainer import patching
from rl_trainer.bench import stock
from rl_trainer.verl.cpu import rollout

GATHER_SECONDS = 0.2


class Rollout(rollout.Rollout):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with patching.applying("bench.untuned_rollout"):
            patching.replace(rollout, "load", stock.load)
            patching.replace(rollout, "generate", stock.generate)
        super().__init__(*args, **kwargs)


class Server:
    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.calls: list[rollout.Call] = []
        self.batch: asyncio.Future[list[Any]] | None = None

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> Any:
        place = len(self.calls)
        self.calls.append((prompt_ids, sampling_params))
        self.batch = self.batch or asyncio.ensure_future(self.send())
        return (await self.batch)[place]

    async def send(self) -> list[Any]:
        """Wait until no request has come for a moment, and generate all that have gathered."""
        seen = 0
        while seen < len(self.calls):
            seen = len(self.calls)
            await asyncio.sleep(GATHER_SECONDS)
        calls, self.calls, self.batch = self.calls, [], None
        return await self.worker.__ray_call__.remote(rollout.answer, calls)


class Replica(rollout.Replica):
    async def launch_servers(self) -> None:
        await super().launch_servers()
        self._server_handle = ray.remote(num_cpus=0)(Server).remote(self.workers[0])
        await self._server_handle.__ray_ready__.remote()
