"""`recipe bench` without `--memory`: runs the suites in benchmarks/, and says what they found."""

import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rl_recipes.base import catalog, console
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, refusal
from rl_recipes.cli import options
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools.bench import results
from rl_recipes.tools.bench.gate import Verdict
from rl_trainer import machine

if TYPE_CHECKING:
    from rl_recipes.tools.bench.session import Session

SUITES = ("rollout", "training")


def run(
    selection: Selection,
    *,
    only: Sequence[str],
    compare: bool,
    rounds: int | None,
    folder: Path | None,
    export: Path | None,
    accept: bool,
    as_json: bool,
) -> int:
    from rl_recipes.tools.bench.session import Session

    if importlib.util.find_spec("pytest_benchmark") is None:
        fix = "Install it, as the extra `rl-recipes[bench]` does. `recipe bench --memory` needs none."
        raise refusal("bench", "The suites run on pytest-benchmark, which is not installed.", fix)
    session = Session(
        selection, folder=folder or results.FOLDER, rounds=rounds, compare=compare, accept=accept
    )
    if not session.jobs:
        reasons = " ".join(f"{job}: {reason}" for job, reason in session.not_measured)
        raise refusal("bench", f"Nothing can be measured here. {reasons}", "Use another machine or --target.")
    suites = list(only or SUITES)
    if not only and selection == Selection() and any(entry.is_local for entry in catalog.entries("recipe")):
        suites.append("memory")
    if _pytest(session, suites) and not session.problems:
        message = "A suite failed; its report is above."
        session.problems.append(Problem(key="bench", message=message, fix="Mend what it names."))
    written = [session.file] if session.file and session.verdicts else []
    written += results.export((each.result for each in session.verdicts), export) if export else []
    if as_json:
        options.emit(_to_json(session) | {"written": list(map(short, written))})
    else:
        click.echo("\n".join(_describe(session)))
        console.report(session.problems, err=False)
        click.echo(f"Wrote {', '.join(map(short, written))}." if written else "Nothing was recorded.")
    return int(bool(session.problems))


def _pytest(session: "Session", suites: list[str]) -> int:
    """Deaf to the working folder's own pytest settings and plugins."""
    import pytest

    folder = catalog.SHIPPED / "benchmarks"
    arguments = [
        *(str(folder / f"test_{suite}.py") for suite in dict.fromkeys(suites)),
        *("-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}", "--import-mode=importlib"),
        *("--disable-plugin-autoload", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"),
        *(
            "-v",
            "--disable-warnings",
            "-s",
            "--no-header",
            "--tb=short",
            "--benchmark-columns=median,min,max,rounds",
        ),
        f"--benchmark-storage={machine.cache() / 'bench'}",
    ]
    with redirect_stdout(sys.stderr):
        status = pytest.main(arguments, plugins=[session])
    if status == pytest.ExitCode.INTERRUPTED:
        raise click.Abort
    return int(status)


def _to_json(session: "Session") -> dict[str, Any]:
    return {
        **options.problems_json(session.problems),
        "results": [
            {"state": each.state, **asdict(each.result), "changes": list(map(asdict, each.changes))}
            for each in session.verdicts
        ],
        "not_measured": [
            {"recipe": str(job.recipe), "target": job.target, "reason": reason}
            for job, reason in session.not_measured
        ],
    }


def _describe(session: "Session") -> Iterator[str]:
    for verdict in session.verdicts:
        yield f"{click.style(verdict.result.name, bold=True)}  {verdict.state}"
        yield console.table(_rows(verdict), indent="  ") + "\n"
    if session.not_measured:
        yield click.style("Not measured", bold=True)
        yield console.table(session.not_measured, indent="  ") + "\n"


def _rows(verdict: Verdict) -> Iterator[tuple[str, str]]:
    result, changes = verdict.result, {each.figure: each for each in verdict.changes}
    yield "machine", result.machine
    for name, figure in results.FIGURES.items():
        if name in result.figures:
            change = changes.get(name)
            against = f"  ({change.value / change.baseline - 1:+.1%} from its baseline)" if change else ""
            yield figure.label, f"{result.figures[name]:,.5g} {figure.unit}{against}"
    if result.phases:
        yield "a step", ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in result.phases.items())
    if result.comparison:
        yield "comparison", str(result.comparison)
    yield ("failure", result.failure) if result.failure else ("method", result.method)
