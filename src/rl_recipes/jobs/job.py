"""A selection with everything resolved: what checks judge and what a plan is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_recipes.base.hardware import Hardware
from rl_recipes.base.settings import Settings
from rl_recipes.images import Image, bundle
from rl_recipes.inputs.data.sources import Source
from rl_recipes.inputs.models import Model
from rl_recipes.jobs.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Job:
    framework: str
    hardware: Hardware
    image: Image
    model: Model
    declared: Settings
    """What the recipe, its target and the command line say. The fingerprint covers these."""
    settings: Settings
    """`declared`, over the framework's `machine_settings` and under its `derived` ones."""
    recipe: Recipe | None = None
    """None for a bare command line, which has no target or data either."""
    target: str | None = None
    data: Source | None = None
    why: str | None = None
    """Why this target was taken, if the user named none."""
    typed: Mapping[str, Any] = field(default_factory=dict)
    """The selection that gives this job again, as JSON."""

    @property
    def code_files(self) -> dict[str, Path]:
        """The trainer side of the framework, and the task: path on PYTHONPATH -> source file."""
        return {**bundle.trainer_files(self.framework), **(self.recipe.task_files if self.recipe else {})}

    def __str__(self) -> str:
        if self.recipe is None:
            return f"{self.framework} on {self.hardware}"
        return f"{self.recipe} --target {self.target}"
