"""The committed training curves that CI holds the code to. docs/reference-curves.md describes them."""

import json

from rl_recipes.base import catalog, hashing
from rl_recipes.jobs import frameworks
from rl_recipes.jobs.job import Job

FOLDER = catalog.SHIPPED / "recipes/_curves"


def digest(job: Job) -> str:
    """Hash the values of the curve that covers the job's algorithm path.

    An algorithm with no curve of its own shares most of its code with the framework's other algorithms,
    so all of their curves stand for it.
    """
    curves = {file.stem: file for file in (FOLDER / job.framework).glob("*.json")}
    path = frameworks.load(job.framework).algorithm_path(job)
    covering = [path] if path in curves else curves
    return hashing.of_value({name: json.loads(curves[name].read_text()) for name in covering})
