"""An all-reduce over all of the job's devices: its sum, its bandwidth, and the way that it travels.

`python -m rl_trainer.verl.doctor.network` is one rank.
"""

import json
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rl_trainer import machine
from rl_trainer.doctor import Check, judged, skipped, stages
from rl_trainer.doctor.quick import Needs
from rl_trainer.verl.doctor import nodes

NAME = "all-reduce"
UNREACHABLE = (
    "Let the nodes reach each other on any port, and name the right interface in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME. On one machine, try NCCL_P2P_DISABLE=1."
)
_BYTES = {"gpu": 2**30, "cpu": 2**25}
_ROUNDS = 3
_TIMEOUT_S = 90
_TCP = "NET/Socket"


@dataclass(frozen=True)
class Rank:
    error: str | None = None
    seconds: float = 0.0
    transports: tuple[str, ...] = ()
    infiniband: tuple[str, ...] = ()


def check(needs: Needs) -> Check:
    if needs.devices * needs.nodes == 1:
        return skipped(NAME, "The job has one device.")
    with tempfile.TemporaryDirectory() as folder:
        # torch's TCP store listens on every interface, so one machine's ranks meet in a file.
        rendezvous = f"file://{folder}/meeting" if needs.nodes == 1 else _tcp_rendezvous()
        by_node = nodes.on_each_node(
            needs, _run_ranks, [(needs, node, rendezvous) for node in range(needs.nodes)]
        )
    return judge(needs.kind, [rank for ranks in by_node for rank in ranks])


def judge(kind: str, ranks: Sequence[Rank]) -> Check:
    for number, rank in enumerate(ranks):
        if rank.error:
            return Check(NAME, "failed", f"Rank {number}: {rank.error}", UNREACHABLE)
    # In a ring, each rank sends all but its own share of the data twice. This is nccl-tests' bus bandwidth.
    sent = 2 * _BYTES[kind] * (len(ranks) - 1) / len(ranks)
    speed = sent / max(rank.seconds for rank in ranks) / 1e9
    transports = sorted({name for rank in ranks for name in rank.transports})
    figure = f"{speed:.3g} GB/s among {len(ranks)} ranks, over {' and '.join(transports) or 'Gloo'}."
    unused = [device for rank in ranks if _TCP in rank.transports for device in rank.infiniband]
    return judged(
        NAME,
        not unused,
        f"{figure} That is TCP, and the machine has InfiniBand ({unused[0]})." if unused else figure,
        "Give the job the devices in /dev/infiniband and unlimited locked memory, use an image with "
        "libibverbs, and unset NCCL_IB_DISABLE and NCCL_NET. The log has NCCL's own account.",
    )


def transports_in(nccl_log: str) -> tuple[str, ...]:
    """Return the transports that NCCL's log names, such as P2P, SHM, NET/IB and NET/Socket."""
    return tuple(sorted(set(re.findall(r" via (NET/[^/\s]+|[A-Z0-9]+)/", nccl_log))))


def _tcp_rendezvous() -> str:
    host = nodes.first_address()
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        port = probe.getsockname()[1]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _run_ranks(needs: Needs, node: int, rendezvous: str) -> list[Rank]:
    def run(device: int) -> Rank:
        with tempfile.TemporaryDirectory() as folder:
            result, nccl_log = Path(folder, "seconds.json"), Path(folder, "nccl.log")
            variables = {
                "RANK": str(node * needs.devices + device),
                "LOCAL_RANK": str(device),
                "WORLD_SIZE": str(needs.nodes * needs.devices),
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_FILE": str(nccl_log),
            }
            command = [sys.executable, "-m", __spec__.name, needs.kind, rendezvous, str(result)]
            error = stages.failure_of(command, variables, 2 * _TIMEOUT_S)
            nccl_output = nccl_log.read_text(errors="replace") if nccl_log.exists() else ""
            print(nccl_output if device == 0 or error else "", flush=True)
            if error:
                return Rank(error)
            seconds = json.loads(result.read_bytes())
        return Rank(None, seconds, transports_in(nccl_output), tuple(machine.infiniband_devices()))

    with ThreadPoolExecutor(needs.devices) as pool:
        return list(pool.map(run, range(needs.devices)))


def _all_reduce(kind: str, rendezvous: str) -> float:
    """Take part in a few all-reduces as one rank, and return the seconds of the quickest."""
    import torch
    import torch.distributed as dist

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if kind == "gpu":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "nccl" if kind == "gpu" else "gloo"
    dist.init_process_group(backend, rendezvous, timedelta(seconds=_TIMEOUT_S), ranks, rank)
    times = []
    for _ in range(1 + _ROUNDS):  # The first one makes the connections.
        values = torch.full((_BYTES[kind] // 4,), rank + 1.0, device=device)
        dist.all_reduce(ready := torch.ones(1, device=device))
        ready.item()  # Reading a value waits for the device.
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - started)
        if not (values == ranks * (ranks + 1) / 2).all():
            raise RuntimeError("The sum is wrong.")
    dist.destroy_process_group()
    return min(times[1:])


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(_all_reduce(sys.argv[1], sys.argv[2])))
