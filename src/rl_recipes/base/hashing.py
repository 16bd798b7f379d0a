"""Content hashes that are the same on every machine."""

import hashlib
import json
from pathlib import Path
from typing import Any


def of_value(value: Any) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def of_file(path: Path, sample_above: int | None = None) -> str:
    """Hash a file, or above `sample_above` bytes only its size and 1,024 blocks spread over it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if sample_above is None or size <= sample_above:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for block in range(1024):
            file.seek(size * block // 1024)
            digest.update(file.read(4096))
        return digest.hexdigest()


def of_text_file(path: Path) -> str:
    """Hash a file without regard to its line endings, which git may rewrite on checkout."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
