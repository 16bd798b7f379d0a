"""A run on a disk that really is small."""

import os
import shlex
import subprocess

from support import real


def on_small_disk(repository, kibibytes, *commands):
    """Run commands offline, with a tmpfs on ./disk that only they see. Returns the last one's output."""
    (repository / "disk").mkdir(exist_ok=True)
    *earlier, last = (command.replace("recipe ", f"{shlex.quote(real.RECIPE)} ", 1) for command in commands)
    script = "; ".join(
        [f"mount -t tmpfs -o size={kibibytes}k none disk || exit", *(f"{each} >&2" for each in earlier), last]
    )
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", "--mount", *as_root, *real.offline("sh", "-c", script)]
    done = subprocess.run(command, cwd=repository, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout
