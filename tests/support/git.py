"""Commits in throw-away repositories, whatever the developer's own git settings are."""

import os
import shutil
import subprocess

from support import ROOT

_VARIABLES = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.com" for role in ("AUTHOR", "COMMITTER")},
}


def run(folder, *arguments):
    command = ["git", "-C", folder, *arguments]
    done = subprocess.run(command, env=os.environ | _VARIABLES, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def commit(folder):
    """Commit all that the folder holds, making it a repository if need be."""
    run(folder, "init")
    run(folder, "add", "--all")
    run(folder, "commit", "--allow-empty", "--message", "Change")
    return run(folder, "rev-parse", "HEAD")


def copy_checkout(folder):
    """This project's files as they are now, without those that git ignores."""
    for name in run(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder
