"""`python -m rl_trainer.tunix.memory REQUEST.json RESULT.json`, with as many virtual CPU devices as chips."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from rl_trainer.tunix import ConfigurationError, models, schema
from rl_trainer.tunix.__main__ import parse
from rl_trainer.tunix.memory.programs import Planner
from rl_trainer.tunix.memory.rehearsal import rehearse


def probe(request: dict[str, Any], previous: dict[str, Any] | None = None) -> dict[str, Any]:
    hparams = schema.with_defaults(parse([f"{k}={json.dumps(v)}" for k, v in request["settings"].items()]))
    chips = hparams["mesh"]["fsdp"] * hparams["mesh"]["tp"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(request["model"]), encoding="utf-8")
        try:
            step = rehearse(Path(folder), hparams, models.build_mesh(hparams, jax.devices()[:chips]))
        except ConfigurationError as error:
            return {"unmodelled": str(error)}

    planner = Planner(
        request["generation"],
        request["grid"],
        cache=Path(os.environ["RECIPE_CACHE"], "tpu-plans"),
        known={plan["hash"]: plan for plan in (previous or {}).get("programs", {}).values()},
        to_the_end=request.get("to_the_end", False),
    )
    plans = {name: planner.plan(name, program) for name, program in step.programs.items()}
    return {"programs": plans, "buffers": step.buffers}


if __name__ == "__main__":
    result = probe(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    Path(sys.argv[2]).write_text(json.dumps(result), encoding="utf-8")
