"""Messages for people. They go to standard error, so that standard output can carry JSON."""

from collections.abc import Iterable

import click

from rl_recipes.problems import Problem


def say(message: str = "") -> None:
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
