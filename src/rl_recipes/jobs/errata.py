"""What is wrong with released recipes and tasks. They cannot be edited, so `recipes/errata.yaml` says it."""

from rl_recipes.base import catalog, console, documents
from rl_recipes.jobs.job import Job

FILE = catalog.SHIPPED / "recipes/errata.yaml"


def announce(job: Job) -> None:
    """Print the known fault of the job's recipe, or else that of the shared task which it uses."""
    shipped = FILE.parent
    if job.recipe is None:
        return
    names = [str(job.recipe)] if job.recipe.entry.folder.is_relative_to(shipped) else []
    if (task := job.recipe.task_files.get("task.py")) and task.is_relative_to(shipped / "_tasks"):
        names.append("@".join(task.parts[-3:-1]))
    faults = documents.load(FILE).tree if names else {}
    if name := next((name for name in names if name in faults), None):
        console.say(f"{name} has a known fault: {faults[name]}")
