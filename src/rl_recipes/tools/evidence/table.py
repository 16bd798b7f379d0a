"""The table of evidence between markers: in README.md of the newest versions, in a recipe's of all."""

import re
from collections.abc import Iterator
from pathlib import Path

from rl_recipes.base import catalog
from rl_recipes.base.catalog import Entry
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, refusal
from rl_recipes.jobs import recipe, selection
from rl_recipes.tools import evidence

BEGIN, END = "<!-- evidence -->", "<!-- /evidence -->"
# A marker has a line to itself, so that a README may mention one in a sentence.
_MARKER = re.compile(rb"^(<!-- /?evidence -->)[ \t]*(?=\r?$)", re.MULTILINE)


def write() -> list[Path]:
    """Returns the files that changed."""
    changed = dict(_stale())
    for path, content in changed.items():
        path.write_bytes(content)
    return list(changed)


def verify() -> Iterator[Problem]:
    for path, _ in _stale():
        yield Problem(key=short(path), message="Its table of evidence is stale.", fix="Run `recipe lock`.")


def _stale() -> Iterator[tuple[Path, bytes]]:
    """In bytes, so that the rest of a README stays exactly as it was saved."""
    own = [entry for entry in catalog.entries("recipe") if entry.is_local]
    pages = {Path.cwd() / "README.md": list({entry.name: entry for entry in own}.values())}
    for entry in own:
        pages.setdefault(entry.folder.parent / "README.md", []).append(entry)
    for path, entries in pages.items():
        before = path.read_bytes() if path.is_file() else b""
        if not (markers := list(_MARKER.finditer(before))):
            continue
        if [marker[1].decode() for marker in markers] != [BEGIN, END]:
            fix = f"Keep one line with {BEGIN}, and below it one with {END}."
            raise refusal(short(path), "The markers of its table of evidence do not pair up.", fix)
        newline = "\r\n" if b"\r\n" in before else "\n"
        table = newline.join(["", "", *_lines(entries, path.parent), "", ""]).encode()
        if (after := before[: markers[0].end()] + table + before[markers[1].start() :]) != before:
            yield path, after


def _lines(entries: list[Entry], beside: Path) -> Iterator[str]:
    yield "| Recipe | Target | Model | Evidence | Peak memory |"
    yield "|---|---|---|---|---|"
    for entry in entries:
        loaded, readme = recipe.load(str(entry)), entry.folder.parent / "README.md"
        name = f"`{entry if sum(each.name == entry.name for each in entries) > 1 else entry.name}`"
        if readme.is_file() and readme.parent != beside:
            name = f"[{name}]({readme.relative_to(beside).as_posix().replace(' ', '%20')})"
        for target in loaded.targets.values():
            job = selection.of_target(loaded, target)
            known = evidence.every(job)
            model = job.model.name.rpartition("/")[2]
            peak = next(filter(None, (_peak(each, job.hardware.device.memory_gib) for each in known)), "")
            cells = [name, f"`{target.name}`", model, ", ".join(map(str, known)), peak]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
            name = ""


def _peak(known: evidence.Evidence, limit_gib: float | None) -> str:
    peak = known.facts.get("peak_gib" if limit_gib else "host_gib")
    if not isinstance(peak, int | float):
        return ""
    return f"{peak:.1f} of {limit_gib:g} GiB" if limit_gib else f"{peak:.1f} GiB of RAM"
