"""What differs between the places where images are built. Each is a flag, a variable or in site.yaml."""

import re
from dataclasses import dataclass, field, fields

from rl_recipes.formats.site import Setting, document, scalar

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


def load(file: str | None = None, /, **flags: str | None) -> Site:
    written = document(file)
    return Site(
        **{
            each.name: scalar(each.name, Setting(**each.metadata), flags.get(each.name), written)
            for each in fields(Site)
        }
    )
