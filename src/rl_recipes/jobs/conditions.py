"""What decides a job's results besides its fingerprint: its effective settings and its reference curve."""

import json
from fnmatch import fnmatchcase
from typing import Any

from rl_recipes.base import hashing
from rl_recipes.jobs import frameworks, reference_curves
from rl_recipes.jobs.job import Job

# These say where files are, how to reach other machines and what to report, and so do not alter training.
_INERT_VARIABLES = ("$*PATH", "$*_HOME", "$*_DIR", "$*_TELEMETRY", "$HF_*", "$WANDB_*", "$NVIDIA_DRIVER_*")


def effective_settings(job: Job) -> dict[str, Any]:
    """Return each setting and `$VARIABLE` that can alter the job's training, as sorted JSON values.

    Whatever is not known to be inert counts, so a default that the runner gains later cannot slip past.
    """
    framework = frameworks.load(job.framework)
    variables = {**job.image.environment, **framework.environment(job)}
    settings = {**framework.trainer_settings(job), **{f"${name}": text for name, text in variables.items()}}
    inert = (*_INERT_VARIABLES, *framework.INERT_SETTINGS)
    kept = sorted(key for key in settings if not any(fnmatchcase(key, pattern) for pattern in inert))
    return {key: json.loads(json.dumps(settings[key])) for key in kept}


def digest(job: Job) -> str:
    """Hash the job's effective settings and its reference curve. No code goes into the hash."""
    return hashing.of_value([effective_settings(job), reference_curves.digest(job)])
