"""The CPU as a verl platform. `patches.cpu` registers it."""

import ctypes
import os
import resource
from contextlib import AbstractContextManager, nullcontext

import psutil
import ray
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA


def cpu_quota() -> int:
    """Return the cores that this container may use, by Ray's private count. torch counts the host's."""
    return max(1, int(ray._private.utils.get_num_cpus(override_docker_cpu_warning=True)))


class Device:
    """What verl asks of `torch.cuda`, answered for this process and the machine's RAM."""

    def is_available(self) -> bool:
        return True

    def get_device_name(self) -> str:
        return "CPU"

    def set_device(self, index: int) -> None:
        """Give this training worker its share of the cores. Ray would leave it a single thread."""
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1, cpu_quota())
        torch.set_num_threads(max(1, cores // int(os.environ.get("RAY_LOCAL_WORLD_SIZE", "1"))))

    def set_rng_state(self, state: torch.Tensor) -> None:
        """Restore torch's own generator, which a checkpoint saves for the device called `cpu`."""
        torch.set_rng_state(state)

    def synchronize(self) -> None:
        """Do nothing, since CPU kernels have finished when they return."""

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
        """Do nothing, since the settings are for CUDA's allocator."""

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()
