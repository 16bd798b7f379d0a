"""Lowers programs for TPUs, and has each distinct one compiled once."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
from jax._src.interpreters import pxla
from jax.sharding import Mesh

from rl_trainer.tunix.memory import compiler
from rl_trainer.tunix.memory.compiler import Plan


def lower(mesh: Mesh, jitted: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The module that this call would give the TPU compiler. It names mesh axes, never devices."""
    # Tunix's models drop their sharding constraints when the first device is a CPU.
    with mesh, mock.patch.object(jax, "devices", return_value=[SimpleNamespace(platform="tpu")] * mesh.size):
        traced = jitted.trace(*args, **kwargs)
        lowered = getattr(traced, "traced", traced).lower(lowering_platforms=("tpu",))  # Flax wraps JAX's.

    # JAX decides only while compiling which inputs and outputs the compiler may shard as it likes.
    with (
        mock.patch.object(pxla, "_cached_compilation", side_effect=InterruptedError) as compile_call,
        contextlib.suppress(InterruptedError),
    ):
        lowered.compile()
    free_inputs, free_outputs = compile_call.call_args.args[3:5]
    return {
        "module": lowered.as_text(),  # Without source locations, so moving code around changes nothing.
        "mesh": dict(mesh.shape),
        "free_inputs": free_inputs,
        "free_outputs": free_outputs,
    }


@dataclass(frozen=True)
class Planner:
    generation: str
    grid: Sequence[int]
    """How the chips are wired, such as (2, 4, 1)."""
    cache: Path
    """Holds plans between runs. JAX's own cache cannot read these compiles back."""
    known: Mapping[str, Plan] = field(default_factory=dict)
    """Plans from elsewhere, by hash."""
    to_the_end: bool = False
    """Generates the kernels too, to confirm that stopping early changes nothing."""

    def plan(self, name: str, program: dict[str, Any]) -> Plan:
        program = program | {"generation": self.generation, "grid": self.grid, "to_the_end": self.to_the_end}
        digest = _hash(program)
        if digest in self.known:
            return self.known[digest]
        file = self.cache / f"{digest}.json"
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(file.read_text(encoding="utf-8")))

        print(f"Compiling the {name} program for {self.generation}.", file=sys.stderr, flush=True)
        plan = {"hash": digest, **_compile(program)}
        self.cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(plan), encoding="utf-8")
        return plan


def _hash(program: dict[str, Any]) -> str:
    """Of the compiler and all that it sees."""
    versions = [importlib.metadata.version(package) for package in ("jax", "jaxlib", "libtpu")]
    return hashlib.sha256(json.dumps([compiler.PLAN_FORMAT, versions, program]).encode()).hexdigest()


def _compile(program: dict[str, Any]) -> Plan:
    with tempfile.TemporaryDirectory(prefix="tpu-compile-") as scratch:
        folder = Path(scratch)
        (folder / "program.json").write_text(json.dumps(program), encoding="utf-8")
        # Flags that are set for the user's own programs would make figures that no one else gets.
        variables = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
        variables |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "TPU_LOG_DIR": scratch}
        # libtpu refuses to load while another process has it, so probes take turns.
        with Path(tempfile.gettempdir(), f"rl-recipes-libtpu-{os.getuid()}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            command = [sys.executable, "-m", compiler.__name__, scratch]
            done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(
                f"The TPU compiler ended with status {done.returncode}:\n{done.stderr[-4000:]}"
            )
        return dict(json.loads((folder / "plan.json").read_text(encoding="utf-8")))
