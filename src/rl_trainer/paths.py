"""Paths for libraries that would read some of their characters as a pattern, a variable or a URL."""

import os
import re
from pathlib import Path


def plain(folder: Path) -> Path:
    """Return the folder's absolute path or, if that has such characters, an alias for this process's life."""
    if not re.search(r"[][*?$:]", str(absolute := folder.resolve())):
        return absolute
    return Path("/proc/self").resolve() / "fd" / str(os.open(folder, os.O_RDONLY))
