"""How much of each TPU chip a Tunix job takes. docs/memory-tpu.md gives the method and its errors."""

from rl_recipes.frameworks.tunix.memory.arithmetic import estimate
from rl_recipes.frameworks.tunix.memory.candidates import candidates
from rl_recipes.frameworks.tunix.memory.compiled import probe, read

__all__ = ["INERT_CODE", "candidates", "estimate", "probe", "read"]

# The probe supplies its own prompts, and neither records nor saves a step.
INERT_CODE = ("tunix/checkpoints.py", "tunix/data.py", "tunix/doctor/*", "tunix/train.py")
