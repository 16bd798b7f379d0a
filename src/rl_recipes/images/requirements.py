"""Reads requirements.in, which says what is wanted, and requirements.txt, which pins all of it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rl_recipes.base import documents
from rl_recipes.base.problems import refusal

WANTED = "requirements.in"
LOCKED = "requirements.txt"

_LINE = re.compile(
    r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?P<extras>\[[^\]]*\])?\s*(?:@\s*(?P<url>\S+).*|[<>=!~;(].*|--hash.*)?"
)
_HASH = re.compile(r"\s*--hash=sha256:[0-9a-f]{64}\b")
_CREDENTIALS = re.compile(r"https?://[^/\s]*@")


@dataclass(frozen=True, kw_only=True)
class Requirement:
    name: str
    extras: str
    url: str | None
    text: str
    """Without its hashes."""
    hashes: tuple[str, ...]
    """Its `--hash=` options."""
    origin: str

    @property
    def is_git(self) -> bool:
        return bool(self.url and self.url.startswith("git+"))

    @property
    def is_pinned(self) -> bool:
        """Say whether it has a version and a hash, or is a git checkout at a commit."""
        if self.is_git:
            return bool(re.search(r"@[0-9a-f]{40}(#|$)", self.url or ""))
        return bool(self.hashes and (self.url or "==" in self.text))


def parse(text: str, path: Path) -> list[Requirement]:
    found = []
    for number, line in _logical_lines(text):
        origin = f"{documents.short(path)}:{number}"
        if _CREDENTIALS.search(line):
            message = "This address holds credentials, which would end up in the lock and in the image."
            fix = "Serve the package from an index or address that needs none."
            raise refusal(path.name, message, fix, origin)
        if not (match := _LINE.fullmatch(line)):
            fix = "Run `recipe lock`." if path.name == LOCKED else "Write NAME, NAME==VERSION or NAME @ URL."
            raise refusal(path.name, "This line is not a requirement.", fix, origin)
        found.append(
            Requirement(
                name=normalised(match["name"]),
                extras=match["extras"] or "",
                url=match["url"],
                text=_HASH.sub("", line),
                hashes=tuple(sorted(option.strip() for option in _HASH.findall(line))),
                origin=origin,
            )
        )
    return found


def normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def read(path: Path) -> list[Requirement]:
    return parse(documents.decode(path.read_bytes(), path), path) if path.exists() else []


def wanted(lineage: Iterable[Path]) -> list[str]:
    """List the requirements to resolve. Naming an inherited package replaces its version, not its extras."""
    lines: dict[str, list[str]] = {}
    extras: dict[str, set[str]] = {}
    for folder in lineage:
        own = read(folder / WANTED)
        for name in {each.name for each in own}:
            lines[name] = [f"{name}{each}" for each in extras.get(name, ())]
        for each in own:
            lines[each.name].append(each.text)
            extras.setdefault(each.name, set()).update({each.extras} - {""})
    return sorted({line for group in lines.values() for line in group})


def replaces(folder: Path, ancestors: Iterable[Path]) -> bool:
    """Say whether the folder's requirements.in names a package that an ancestor's names too."""
    inherited = {each.name for ancestor in ancestors for each in read(ancestor / WANTED)}
    return any(each.name in inherited for each in read(folder / WANTED))


def versions(lock: str) -> list[str]:
    """List the `name==version` and `name @ git+URL` pins in a lock, however damaged the rest of it is."""
    return re.findall(r"^[\w.-]+(?:==[\w.+!]+| @ git\+\S+)", lock, re.MULTILINE)


def hash_option(lock: str) -> str:
    """Return uv's option for checking a lock's hashes. --require-hashes turns down git checkouts."""
    return "--verify-hashes" if re.search(r"^\S+ @ git\+", lock, re.MULTILINE) else "--require-hashes"


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    first, words = 1, list[str]()
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        first = first if words else number
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield first, " ".join(words)
            words = []
