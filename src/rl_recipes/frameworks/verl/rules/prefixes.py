"""A bare command line goes to Hydra as it stands, so its prefixes must be the ones that Hydra wants."""

from collections.abc import Iterator
from dataclasses import replace

from rl_recipes.base import overrides, schema
from rl_recipes.base.problems import Problem
from rl_recipes.frameworks.verl.layout import Layout


def prefix_suits_hydra(layout: Layout) -> Iterator[Problem]:
    """In a recipe, the runner spells the command line itself."""
    job = layout.job
    keys, defaults = job.image.schema, schema.defaults(job.image.schema)
    for override in map(overrides.parse, job.selection.overrides if job.recipe is None else ()):
        key, is_scalar = override.key, not isinstance(override.value, dict | list)
        if not schema.allows(keys, key) or job.settings.get("model_engine", "dp") != "dp":
            continue
        if schema.is_added(keys, key) and not override.prefix:
            message = "verl's config file lacks this key, so Hydra refuses it without a +."
        elif override.prefix == "+" and is_scalar and not schema.is_added(keys, key) and defaults.get(key):
            message = "verl's config file has this key, so Hydra refuses it with a single +."
        else:
            continue
        yield job.settings.problem(key, message, f"Write {replace(override, prefix='++')}.", "warning")
