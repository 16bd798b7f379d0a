"""`recipe memory` and `recipe fit`."""

import shlex

import click

from rl_recipes.base import console
from rl_recipes.base.problems import refuse_errors
from rl_recipes.checks import check_settings
from rl_recipes.checks.fit import fit
from rl_recipes.cli import options
from rl_recipes.estimates import exact, verdict
from rl_recipes.estimates.memory import Unmodelled
from rl_recipes.estimates.usage import GIB, PARTS, Usage, gib
from rl_recipes.jobs.job import Job
from rl_recipes.jobs.selection import Selection, resolve
from rl_recipes.tools.bench import memory_gate

_UNKNOWN = ("peak_gib", "fits", "weights_gib", "kv_bytes_per_token", "host_gib")


@click.command("memory")
@options.selection_options
@options.framework_option
@click.option(
    "--exact", "is_exact", is_flag=True, help="Trace or compile the real step. Needs no accelerator."
)
@options.json_option
def memory_command(selection: Selection, is_exact: bool, as_json: bool) -> None:
    """Show the peak memory of one device in each phase, with sequences at their limits."""
    job = options.announce_target(resolve(selection))
    refuse_errors(check_settings(job))
    try:
        usage = _exact(job) if is_exact else verdict.estimate(job)
    except Unmodelled as reason:
        known: dict[str, object] = {"limit_gib": job.hardware.device.memory_gib, "method": "none"}
        document = {**dict.fromkeys(_UNKNOWN), **known, "phases": {}, "notes": [str(reason)]}
        options.emit(document) if as_json else click.echo(f"{job} is not modelled. {reason}")
        return
    options.emit(usage.to_json()) if as_json else click.echo(_describe(job, usage))


@click.command("fit")
@options.selection_options
@options.framework_option
@click.option("--exact", "confirm", is_flag=True, help="Confirm the settings by the exact method.")
@options.json_option
def fit_command(selection: Selection, confirm: bool, as_json: bool) -> None:
    """Find the fastest memory settings that fit, leaving the batch, lengths and algorithm as they are."""
    found = fit(selection, options.announce_target(resolve(selection)), confirm=confirm)
    if as_json:
        usage = found.usage
        figures = {"peak_gib": gib(usage.peak.total), "limit_gib": usage.limit_gib, "method": usage.method}
        options.emit({"overrides": found.overrides, **figures})
        return
    console.say(_describe(found.job, found.usage))
    console.say("\nAdd these:" if found.overrides else "\nIts settings are already the fastest that fit.")
    for override in found.overrides:
        click.echo(shlex.quote(override))


def _exact(job: Job) -> Usage:
    baseline = memory_gate.baseline(job)
    return exact.usage(job, exact.run_probe(job, baseline.reading if baseline else None))


def _describe(job: Job, usage: Usage) -> str:
    def cells(name: str, sizes: list[float]) -> list[str]:
        widths = map(len, headings[1:])
        return [
            name,
            *(f"{size / GIB:{width}.1f}" if size else "" for size, width in zip(sizes, widths, strict=True)),
        ]

    headings = ["GiB", *(part.replace("kv_", "KV ") for part in PARTS), " total"]
    rows = [
        cells(each.name, [*(each.parts.get(part, 0) for part in PARTS), each.total]) for each in usage.phases
    ]
    failing = [verdict.explain(job, phase, "with sequences at their limits") for phase in usage.failing()]
    fits = f"Fits: {usage.peak.total / GIB:.1f} of {usage.limit_gib} GiB, which leaves {usage.headroom:.0%}."
    weights, cache = usage.rollout_weights / GIB, usage.kv_bytes_per_token
    return "\n".join(
        [
            f"{job}: one {job.hardware.device.name} ({usage.method})\n",
            console.table([headings, *rows]),
            f"\nThe rollout engine holds {weights:.2f} GiB of weights and {cache:,.0f} KV bytes a token.",
            *([f"Each node needs about {usage.host / GIB:.0f} GiB of RAM."] if usage.host else []),
            *(f"- {note}" for note in usage.notes),
            "",
            *([f"Does not fit. {each}" for each in failing] or [fits]),
        ]
    )
