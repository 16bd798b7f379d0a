"""What differs between the places where images are built. Each is a flag or a RECIPE_* variable."""

import os
import re
from dataclasses import dataclass, field, fields

from rl_recipes.problems import refusal

_REPOSITORY = r"[a-z0-9][a-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*"
# A build argument is kept in the image's history, so an address may not hold credentials or a query.
_URL = r"https?://[\w.-]+(:\d+)?(/[\w./+~-]*)?"


def _setting(about: str, pattern: str, example: str) -> dict[str, str]:
    return {"about": about, "pattern": pattern, "example": example}


@dataclass(frozen=True, kw_only=True)
class Site:
    registry: str | None = field(
        default=None, metadata=_setting("Where images are pushed and looked for.", _REPOSITORY, "ghcr.io/me")
    )
    base_mirror: str | None = field(
        default=None,
        metadata=_setting("A registry to pull the pinned base from.", _REPOSITORY, "mirror.gcr.io"),
    )
    base_image: str | None = field(
        default=None,
        metadata=_setting(
            "Another base, by digest.", r"[\w.:/-]+@sha256:[0-9a-f]{64}", "example.com/python@sha256:DIGEST"
        ),
    )
    apt_mirror: str | None = field(
        default=None,
        metadata=_setting("A Debian mirror, in place of the snapshot.", _URL, "http://deb.debian.org"),
    )
    index_url: str | None = field(
        default=None, metadata=_setting("A mirror of PyPI.", _URL, "https://example.com/simple")
    )
    build_network: str | None = field(
        default=None, metadata=_setting("The Docker network of a build.", r"[\w.-]+", "host")
    )

    def base(self, pinned: str) -> str:
        """Where to get the base that an image pins."""
        if self.base_image or not self.base_mirror:
            return self.base_image or pinned
        first, slash, rest = pinned.partition("/")
        is_host = slash and (first == "localhost" or re.search("[.:]", first))
        # Docker Hub keeps its official images under library/.
        return f"{self.base_mirror}/{rest if is_host else pinned if slash else f'library/{pinned}'}"


def load(**flags: str | None) -> Site:
    values = {}
    for setting in fields(Site):
        flag, variable = flags.get(setting.name), f"RECIPE_{setting.name.upper()}"
        if value := (flag or os.environ.get(variable, "")).rstrip("/"):
            if not re.fullmatch(setting.metadata["pattern"], value):
                name = f"--{setting.name.replace('_', '-')}" if flag else variable
                fix = f"Write it like {setting.metadata['example']}, with no credentials."
                raise refusal(name, "This value is not valid.", fix)
            values[setting.name] = value
    return Site(**values)
