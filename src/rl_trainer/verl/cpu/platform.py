"""The CPU as a verl platform, through verl's public registries."""

import ctypes
import gc
import os
import resource
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
import wrapt
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

from rl_trainer.verl import patches


class Device:
    """What verl asks of `torch.cuda`, answered for this process and the machine's RAM."""

    def is_available(self) -> bool:
        return True

    def get_device_name(self) -> str:
        return "CPU"

    def set_device(self, index: int) -> None:
        """Called once in each training worker. Ray would leave it a single thread."""
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1, patches.cpu_quota())
        torch.set_num_threads(max(1, cores // int(os.environ.get("RAY_LOCAL_WORLD_SIZE", "1"))))

    def set_rng_state(self, state: torch.Tensor) -> None:
        """A checkpoint's state for the device called `cpu` is torch's own."""
        torch.set_rng_state(state)

    def synchronize(self) -> None:
        """CPU kernels have finished when they return."""

    def empty_cache(self) -> None:
        """Hand freed memory back to the system, where the C library is one that would keep it."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def memory_allocated(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def max_memory_allocated(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def mem_get_info(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total


class Platform(PlatformCUDA):
    """Derives from CUDA's to keep Ray's `GPU` resource, the count by which verl places its workers."""

    device_name = "cpu"
    vendor_name = "cpu"
    device_module = Device()

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def set_allocator_settings(self, settings: str) -> None:
        """They tune CUDA's allocator."""

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()


def register() -> None:
    # What has been imported by now lasts as long as the process, and every full collection would walk it.
    gc.freeze()
    PlatformRegistry.register(platform="cpu")(Platform)
    wrapt.register_post_import_hook(register_engines, patches.FSDP)
    wrapt.register_post_import_hook(register_replica, "verl.workers.rollout.replica")


def register_engines(fsdp: Any) -> None:
    """FSDP2 shards over gloo as it does over NCCL. FSDP1 needs an accelerator."""
    engines = {"language_model": fsdp.FSDPEngineWithLMHead, "value_model": fsdp.FSDPEngineWithValueHead}
    for model_type, engine in engines.items():
        fsdp.EngineRegistry.register(model_type=model_type, backend="fsdp2", device="cpu")(engine)


def register_replica(replica: Any) -> None:
    def load() -> type:
        from rl_trainer.verl.cpu.rollout import Replica

        return Replica

    replica.RolloutReplicaRegistry.register("cpu", load)
