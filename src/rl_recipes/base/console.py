"""Messages for people. They go to standard error, so that standard output can carry JSON."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from rl_recipes.base.problems import Problem


class Stderr:
    """Standard error for a runner, which must close its record even when nobody reads any more."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # A live display puts itself in that place.

    def write(self, text: str) -> int:
        with suppress(OSError):  # The terminal was closed, or the other end of a pipe.
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(message: str = "") -> None:
    with suppress(OSError):
        click.echo(message, err=True)


def report(problems: Iterable[Problem], *, err: bool = True) -> None:
    for problem in problems:
        label = click.style(f"{problem.severity}:", fg="red" if problem.severity == "error" else "yellow")
        heading = click.style(problem.heading, bold=True)
        click.echo(f"{label} {heading}\n  {problem.message}\n  {problem.fix}\n", err=err)


def table(rows: Iterable[Iterable[object]], *, indent: str = "") -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
