"""`python -m rl_trainer.tunix key=JSON ...`, with dotted keys, in a run's folder."""

import importlib
import json
import os
import sys
from pathlib import Path

import jax

from rl_trainer.tunix import ConfigurationError, Hparams, schema, train


def parse(arguments: list[str]) -> Hparams:
    hparams: Hparams = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        *parents, name = key.split(".")
        section = hparams
        for parent in parents:
            section = section.setdefault(parent, {})
        try:
            section[name] = json.loads(text)
        except json.JSONDecodeError:
            raise ConfigurationError(
                f"{argument!r} is not key=JSON. Put a string in double quotes."
            ) from None
    return hparams


def main() -> None:
    if cache := os.environ.get("RECIPE_CACHE"):
        jax.config.update("jax_compilation_cache_dir", str(Path(cache, "jax")))
        # Loading and set-up run hundreds of small programs, which JAX would not think worth keeping.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    hparams = schema.with_defaults(parse(sys.argv[1:]))
    train.train(hparams, importlib.import_module("task").compute_score, Path.cwd())


if __name__ == "__main__":
    main()
