"""How much of each TPU chip a Tunix job takes. docs/memory-tpu.md gives the method and its errors."""

from typing import Final

from rl_recipes.frameworks.tunix.memory.arithmetic import estimate
from rl_recipes.frameworks.tunix.memory.candidates import candidates
from rl_recipes.frameworks.tunix.memory.compiled import probe, read

__all__ = ["EXACT_METHOD", "INERT_CODE", "candidates", "estimate", "probe", "read"]

EXACT_METHOD: Final = "compiled"

# The probe supplies its own prompts, and neither records nor saves a step.
INERT_CODE = ("tunix/checkpoints.py", "tunix/data.py", "tunix/doctor/*", "tunix/train.py")
