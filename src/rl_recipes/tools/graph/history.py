"""The graph's fingerprints at a git revision. As a program, it prints those of the working folder."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rl_recipes.base import catalog, console
from rl_recipes.base.problems import Refused, refusal
from rl_recipes.tools.graph.declare import Graph, own_entries


def fingerprints_at(revision: str) -> dict[str, str]:
    """Return each node's fingerprint by label. One that cannot be worked out is left out, as if changed."""
    commit = _commit(revision)
    top = Path(_git("rev-parse", "--show-toplevel").strip())
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        _check_out(top, commit, copy)
        folder = copy / Path.cwd().relative_to(top)
        folder.mkdir(parents=True, exist_ok=True)
        variables = dict(os.environ)
        if Path.cwd() == catalog.SHIPPED:
            # In this project's checkout the code is an input too, so the revision's own code runs.
            variables["PYTHONPATH"] = str(folder / "src")
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        console.say(f"The graph cannot be worked out at {revision}, so everything counts as affected.")
        return {}
    return dict(json.loads(done.stdout))


def _commit(revision: str) -> str:
    try:
        return _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    except (OSError, subprocess.CalledProcessError):
        fix = "Name a commit that is fetched, or name the changed paths."
        raise refusal("--since", f"git knows no commit {revision} here.", fix) from None


def _check_out(top: Path, commit: str, copy: Path) -> None:
    """Write the commit's files to `copy` through a scratch index, so that the repository is not touched."""
    index = {"GIT_INDEX_FILE": str(copy.with_name("index")), "GIT_LFS_SKIP_SMUDGE": "1"}
    _git("-C", top, "read-tree", commit, variables=index)
    _git("-C", top, "checkout-index", "--all", f"--prefix={copy}/", variables=index)
    # What git ignores, such as a model's folder, has no history, so it counts as unchanged.
    ignored = _git("-C", top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    for name in ignored.split("\0"):
        if name and "__pycache__" not in name and not os.path.lexists(copy / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).symlink_to(top / name)


def _git(*arguments: str | Path, variables: dict[str, str] | None = None) -> str:
    environment = os.environ | (variables or {})
    return os.fsdecode(
        subprocess.run(["git", *arguments], env=environment, capture_output=True, check=True).stdout
    )


def fingerprints() -> dict[str, str]:
    graph, found = Graph(), {}
    for kind, reference in own_entries():
        with suppress(Refused):
            for node in graph.nodes_of(kind, reference):
                found[node.label] = node.fingerprint
    return found


if __name__ == "__main__":
    print(json.dumps(fingerprints()))
