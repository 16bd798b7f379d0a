"""`python -m rl_trainer.tunix.memory.compiler FOLDER`: compiles FOLDER/program.json to FOLDER/plan.json.

The TPU compiler optimises, rematerialises and schedules a program, and gives every buffer its address. Only
then does it generate the kernels, which takes some fifty times as long and moves no buffer. No option ends
it there, so it runs in this process, which leaves as soon as XLA has dumped the addresses.
"""

import json
import os
import re
import sys
import traceback
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compiler as jax_compiler
from jax._src import dispatch
from jax._src.interpreters import mlir, pxla
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

Plan = dict[str, Any]
"""Bytes per chip: `arguments`, `outputs` that reuse no argument, and `temporaries`. Or only a `refusal`."""

PLAN_FORMAT = 1
"""Raise it with any change here that alters a plan, so that no cache or baseline supplies an old one."""


def plan(program: dict[str, Any], dump: Path) -> Plan:
    compiled = futures.ThreadPoolExecutor(1).submit(_compile, program, dump)
    while True:
        finished = not futures.wait([compiled], timeout=0.1).not_done
        # The report follows the assignment, so once it exists the assignment is whole.
        for report in dump.glob("*-memory-usage-report.txt"):
            assignment = report.with_name(report.name.replace("memory-usage-report", "buffer-assignment"))
            figures = read_assignment(assignment.read_text(encoding="utf-8"))
            return figures | _outcome(compiled) if program["to_the_end"] else figures
        if finished:
            if "refusal" in (outcome := _outcome(compiled)):
                return outcome
            raise RuntimeError(f"The compiler finished without writing a memory report to {dump}.")


def read_assignment(text: str) -> Plan:
    """Adds up the allocations in HBM. Those with a colour are in the chip's small on-core memories."""
    sizes = {"arguments": 0, "outputs": 0, "temporaries": 0}
    for size, traits in re.findall(r"^allocation \d+: size (\d+)(.*)$", text, re.MULTILINE):
        if ", color " in traits or "thread-local" in traits:
            continue
        is_argument, is_output = ", parameter " in traits, "maybe-live-out" in traits
        sizes["arguments" if is_argument else "outputs" if is_output else "temporaries"] += int(size)
    if not sizes["arguments"]:
        raise ValueError("The buffer assignment lists no argument, so its format has changed.")
    return sizes


def _outcome(compiled: futures.Future[Any]) -> Plan:
    try:
        statistics = compiled.result().get_compiled_memory_stats()
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        return {"refusal": str(error).removeprefix("RESOURCE_EXHAUSTED: ").splitlines()[0]}
    names = [name for name in dir(statistics) if name.endswith("_in_bytes") and not name.startswith("host")]
    return {"executable": {name: getattr(statistics, name) for name in names}}


def _compile(program: dict[str, Any], dump: Path) -> Any:
    """What `Lowered.compile` does, for a module that another process lowered."""
    generation, grid = program["generation"], program["grid"]
    name = "x".join(map(str, grid if generation == "v5p" else grid[:2]))
    topology = topologies.get_topology_desc(f"{generation}:{name}", "tpu", chips_per_host_bounds=tuple(grid))
    mesh = jax.make_mesh(tuple(program["mesh"].values()), tuple(program["mesh"]), devices=topology.devices)
    chips = tuple(mesh.devices.flat)
    inputs, outputs = program["free_inputs"], program["free_outputs"]
    with mlir.make_ir_context():
        module = ir.Module.parse(program["module"])
        options = pxla.create_compile_options(
            module,
            dispatch.should_tuple_args(len(inputs), "tpu"),
            inputs,
            outputs,
            chips[0].client,
            np.array(chips),
            {"xla_dump_to": str(dump)},
        )
        return jax_compiler.backend_compile_and_load(
            chips[0].client, module, xla_client.DeviceList(chips), options, []
        )


def main(folder: Path) -> None:
    program = json.loads((folder / "program.json").read_text(encoding="utf-8"))
    (folder / "plan.json").write_text(json.dumps(plan(program, folder / "dump")), encoding="utf-8")


if __name__ == "__main__":
    # An ordinary exit would wait for the kernels.
    try:
        main(Path(sys.argv[1]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
