"""Whether this machine can run a job, asked before anything large is downloaded."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from rl_recipes import hub, launchers, machine
from rl_recipes.job import Job
from rl_recipes.problems import Problem, either

_BYTES_PER_WEIGHT = 2
_BYTES_PER_CHECKPOINTED_WEIGHT = 12
"""An fp32 weight and Adam's two moments."""


def credentials(job: Job) -> Iterator[Problem]:
    for name in job.recipe.secrets if job.recipe else ():
        if not os.environ.get(name):
            yield Problem(
                key=name, message="The recipe needs this secret, and it is not set.", fix="Export it."
            )
    model = job.model
    if model.gated and not hub.has_token() and not hub.cached_model(model.id, model.revision):
        fix = f"Accept its licence at https://huggingface.co/{model.id} and export HF_TOKEN, or use --model."
        yield Problem(key="HF_TOKEN", message=f"{model.id} is gated, and HF_TOKEN is not set.", fix=fix)


def disk(job: Job, needs: Mapping[str, tuple[Path, float]], output: Path | None) -> Iterator[Problem]:
    """`needs` is what the launcher will write, as what -> (where, GiB). Needs on one disk add up."""
    needs = dict(needs)
    billions = job.model.shape.parameters / 2**30 if job.model.shape else 0
    if not job.model.folder and not hub.cached_model(job.model.id, job.model.revision):
        needs["the model"] = hub.cache(), billions * _BYTES_PER_WEIGHT
    yield from _short_of_room(needs)
    if output:
        # A guess: LoRA writes far less, and a critic twice as much.
        needs["a checkpoint of the full model"] = output, billions * _BYTES_PER_CHECKPOINTED_WEIGHT
        for problem in _short_of_room(needs):
            if "checkpoint" in problem.message:
                yield Problem(**{**vars(problem), "severity": "warning"})


def _short_of_room(needs: Mapping[str, tuple[Path, float]]) -> Iterator[Problem]:
    disks: dict[int, dict[str, tuple[Path, float]]] = {}
    for what, (path, gib) in needs.items():
        disks.setdefault(machine.existing_parent(path).stat().st_dev, {})[what] = path, gib
    for shares in disks.values():
        path = next(iter(shares.values()))[0]
        if (free := machine.free_gib(path)) < sum(gib for _, gib in shares.values()):
            sum_ = " + ".join(f"{gib:.1f} GiB for {what}" for what, (_, gib) in shares.items())
            fix = "Free some room, or use another disk: RECIPE_CACHE, UV_CACHE_DIR, HF_HOME and --output."
            yield Problem(key="disk", message=f"{path} has {free:.1f} GiB free, and needs {sum_}.", fix=fix)


def one_machine(job: Job) -> Iterator[Problem]:
    if (wanted := job.hardware).nodes > 1:
        message = f"{wanted} spans {wanted.nodes} machines, and this launcher uses one."
        fix = f"Name a cluster with --on {either(launchers.CLUSTERS)}, or choose a target with one node."
        yield Problem(key="hardware", message=message, fix=fix)


def host(job: Job) -> Iterator[Problem]:
    """Memory and accelerators, for a launcher that trains on this machine."""
    wanted = job.hardware
    if sys.platform != "linux":
        message = f"The trainers' locks are for Linux, and this is {sys.platform}."
        yield Problem(key="platform", message=message, fix="Use a Linux machine, a container or WSL.")
    yield from one_machine(job)
    if (available := machine.available_memory_gib()) < job.image.needs.memory_gib:
        message = (
            f"{available:.1f} GiB of memory is available, and {job.image} needs {job.image.needs.memory_gib}."
        )
        yield Problem(key="host-memory", message=message, fix="Stop other programs, or use a larger machine.")
    if wanted.kind == "gpu":
        yield from _gpus(job)
    if wanted.kind == "tpu" and (chips := machine.tpu_chips()) != [wanted.device.name] * wanted.per_node:
        has = f"{len(chips)} {chips[0]} chips" if chips else "no TPU"
        fix = "Run it on such a TPU VM, or use --hardware or --target cpu."
        yield Problem(
            key="hardware", message=f"The job is for {wanted}, and this machine has {has}.", fix=fix
        )


def local_tools(job: Job) -> Iterator[Problem]:
    """What a container would bring along."""
    if (free := machine.free_gib(Path("/dev/shm"))) < job.image.needs.shm_gib:
        message = f"It has {free:.2f} GiB free, and {job.image} needs {job.image.needs.shm_gib}."
        fix = f"Start the container with --shm-size={job.image.needs.shm_gib}g, or remount it larger."
        yield Problem(key="/dev/shm", message=message, fix=fix)
    if job.hardware.kind == "gpu" and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        message = "Triton compiles a launcher for each GPU kernel at run time, and there is no C compiler."
        yield Problem(key="compiler", message=message, fix="Install gcc.")


def _gpus(job: Job) -> Iterator[Problem]:
    wanted, gpus = job.hardware, machine.gpus()
    if len(gpus) < wanted.per_node:
        message = (
            f"The job is for {wanted}, and nvidia-smi and CUDA_VISIBLE_DEVICES leave {len(gpus)} GPU(s)."
        )
        yield Problem(
            key="hardware", message=message, fix="Use --hardware for what you have, or --target cpu."
        )
        return
    if int(gpus[0].driver.partition(".")[0]) < job.image.needs.driver:
        message = (
            f"The NVIDIA driver is {gpus[0].driver}, and {job.image} needs {job.image.needs.driver} or later."
        )
        yield Problem(key="driver", message=message, fix="Upgrade the driver.")
    taken = gpus[: wanted.per_node]
    if busy := [gpu for gpu in taken if not gpu.is_free]:
        free = [gpu.index for gpu in gpus if gpu.is_free][: wanted.per_node]
        others = f"Set CUDA_VISIBLE_DEVICES={','.join(free)} to use free ones."
        fix = others if len(free) == wanted.per_node else "Wait for the other job, or stop it."
        uses = ", ".join(f"GPU {gpu.index} has {gpu.used_gib:.1f} GiB in use" for gpu in busy)
        yield Problem(key="gpus", message=f"{uses}.", fix=fix)
    smallest = min(taken, key=lambda gpu: gpu.total_gib)
    if smallest.total_gib < (wanted.device.memory_gib or 0):
        message = (
            f"The job is sized for {wanted.device.memory_gib} GiB a GPU, "
            f"and this {smallest.name} has {smallest.total_gib:.1f}."
        )
        yield Problem(
            key="hardware", message=message, fix="Name this GPU with --hardware, or another --target."
        )
