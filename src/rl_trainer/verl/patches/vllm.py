"""Patches to vLLM and to verl's link with it. vLLM's workers load the plugin with verl's worker extension."""

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from rl_trainer.patching import around

_LOOPBACK = ("tcp://127.0.0.1:", "tcp://[::1]:")
_POLL_MILLISECONDS = 500


def rendezvous_replica_in_a_file(gpu_worker: Any) -> None:
    """Have a replica's ranks meet in a file, in the folder that the supervisor made for Ray.

    torch's TCP store listens on every interface, whatever its address, and asks for no password. For a
    replica that spans nodes or has data parallelism, vLLM goes on to choose an address of its own.
    """

    @around(gpu_worker, "init_distributed_environment")
    def initialize(start: Any, world_size: int, rank: int, method: str, *args: Any, **options: Any) -> None:
        folder, job = os.environ.get("RAY_TMPDIR"), os.environ.get("VERL_RAY_JOB_ID")
        if folder and job and method.startswith(_LOOPBACK):
            name = f"vllm-{job}-{os.environ['VERL_REPLICA_RANK']}-{method.rpartition(':')[2]}"
            method = f"file://{Path(folder, name).absolute()}"
        start(world_size, rank, method, *args, **options)


class WatchedSocket:
    """The socket that sends weights. While it waits for vLLM, it raises any error of the receiving call."""

    def __init__(self, socket: Any, receiving: Future[Any]) -> None:
        self.socket, self.receiving = socket, receiving
        self.close = socket.close

    def send_pyobj(self, message: Any) -> None:
        import zmq

        self._wait_for(zmq.POLLOUT)
        self.socket.send_pyobj(message)

    def recv(self) -> Any:
        import zmq

        self._wait_for(zmq.POLLIN)
        return self.socket.recv()

    def _wait_for(self, event: int) -> None:
        while not self.socket.poll(_POLL_MILLISECONDS, event):
            if self.receiving.done():
                self.receiving.result()


def fail_on_weight_sync_errors(rollout: Any) -> None:
    """Raise vLLM's error while the trainer is still waiting for it to acknowledge a bucket of weights.

    verl looks for one only afterwards, so if vLLM died or could not load a bucket, the run would hang.
    """
    calls: dict[str, Future[Any]] = {}  # By socket. Only a replica's first rank makes the call.

    @around(rollout.ServerAdapter, "_execute_method")
    async def execute(original: Any, self: Any, *args: Any, non_block: bool = False, **options: Any) -> Any:
        result = await original(self, *args, non_block=non_block, **options)
        if non_block and result is not None:
            calls[self.zmq_handle] = result.future()
        return result

    @around(rollout.BucketedWeightSender, "_init_socket")
    def open_socket(original: Any, self: Any) -> None:
        original(self)
        if self.zmq_handle in calls:
            self.socket = WatchedSocket(self.socket, calls.pop(self.zmq_handle))
