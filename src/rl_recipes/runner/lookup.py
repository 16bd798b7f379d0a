"""Finds a run by what a user typed, and gives it with the state that it has now."""

from rl_recipes.base.documents import expanded
from rl_recipes.runs import console_log, history, record
from rl_recipes.runs.history import History
from rl_trainer.supervise import LOG


def read_history(reference: str) -> History:
    """`reference` is a run's id, folder or URI, or the path of a console log."""
    path = expanded(reference)
    if path.is_dir() or not path.exists():
        return history.of_run(record.find(reference))
    # The record beside one of our own logs knows more than the log does.
    if path.name in (record.NAME, LOG) and path.with_name(record.NAME).is_file():
        return history.of_run(record.find(str(path.parent)))
    return console_log.read(path.absolute())
