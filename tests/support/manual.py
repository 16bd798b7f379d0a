"""Reading the manual's pages: their code blocks, and the commands and output that they show."""

import re
from dataclasses import dataclass

from support import ROOT

PAGES = sorted(
    page for pattern in ["*.md", "docs/*.md", "recipes/*/README.md"] for page in ROOT.glob(pattern)
)
# A fenced block, with the HTML comment that may stand on the line before it.
FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# A run's id, a duration or a number.
FIGURE = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}|(?:\d+[hm] )*\d+[hms]\b|\d[\d,.]*")


@dataclass(frozen=True)
class Block:
    comment: str
    language: str
    text: str

    @property
    def commands(self):
        """Each command that follows a `$` prompt, paired with the output that is shown for it."""
        sessions = re.split(r"^\$ ", self.text, flags=re.MULTILINE)[1:]
        return [session.partition("\n")[::2] for session in sessions]


def blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


def assert_shows(shown, printed, *, figures_vary=False):
    """Assert that the output is as shown, but for spacing. `…` stands for any text, even several lines."""

    def normalised(text):
        return " ".join((FIGURE.sub("#", text) if figures_vary else text).split())

    pattern = ".*".join(re.escape(normalised(part)) for part in shown.split("…"))
    assert re.fullmatch(pattern, normalised(printed)), f"The page shows:\n{shown}\nIt printed:\n{printed}"
