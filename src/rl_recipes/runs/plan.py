"""The plan: one frozen value that `--dry-run` prints, every launcher consumes and the run record stores."""

import re
import secrets
import subprocess
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rl_recipes import launchers
from rl_recipes.base import hashing
from rl_recipes.base.problems import refusal, show
from rl_recipes.images import bundle
from rl_recipes.jobs import conditions, fingerprint, frameworks
from rl_recipes.jobs.job import Job
from rl_recipes.runs import buckets
from rl_trainer import supervise

RETRIES = 2
CODE = supervise.CODE
"""The folder on the trainer's PYTHONPATH, relative to the run's folder like every path in a plan."""
MODEL = "inputs/model"
REQUIREMENTS = "inputs/requirements.txt"

# The runner has fetched all that a trainer reads, so nothing in it has a reason to call out.
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    id: str
    recipe: str
    target: str
    framework: str
    fingerprint: str
    fingerprint_parts: dict[str, Any]
    commit: str | None
    """Of the repository that holds the recipe, ending in `-dirty` if that has uncommitted changes."""
    code_hash: str
    hardware: str
    nodes: int
    image: dict[str, str]
    """`name`, `python` and `lock_hash`."""
    model: str
    data: str
    hparams: dict[str, Any]
    command: list[str]
    environment: dict[str, str]
    secrets: list[str]
    """Names only. A launcher reads the values when it starts the trainer."""
    selection: dict[str, Any]
    """What the user typed, and in which `repository`, so that `resume` can see whether it has changed."""
    launcher: str
    retries: int
    output: str
    """A folder, or a bucket's URI."""
    folder: Path
    """Where the trainer writes: the output, or a local folder that stands in for the bucket."""
    conditions_hash: str | None = None
    """Of the effective settings and the reference curve that the whole run had, if that is known."""
    tags: dict[str, str] = field(default_factory=dict)
    image_environment: dict[str, str] = field(default_factory=dict)
    """The image's variables as its container has them, for a launcher that runs none."""
    site: dict[str, Any] = field(default_factory=dict)
    """On a cluster: its `site.Site`."""
    resources: dict[str, Any] = field(default_factory=dict)
    """On a cluster: what each node asks for besides its accelerators."""

    @property
    def is_remote(self) -> bool:
        """Whether it trains on a cluster, whose job outlives the runner."""
        return bool(self.resources)

    def at(self, output: str | Path) -> "Plan":
        output = buckets.normal(output)
        # A cluster run's copy has no checkpoints, so a run on this machine must not take it for its own.
        purpose = "cluster" if self.launcher in launchers.CLUSTERS else "work"
        folder = buckets.local_folder(output, purpose) if buckets.is_uri(output) else Path(output)
        return replace(self, output=output, folder=folder.resolve())

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder)}

    @classmethod
    def from_json(cls, tree: dict[str, Any]) -> "Plan":
        known = {each.name: tree[each.name] for each in fields(cls) if each.name in tree}
        known["folder"] = Path(tree["folder"])
        return cls(**known)


def new_id(recipe: str) -> str:
    return f"{recipe.partition('@')[0]}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def parse_tags(tags: Iterable[str]) -> dict[str, str]:
    """Held to the rule of a Kubernetes label, so that they are valid on every launcher."""
    word, parsed = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", {}
    for tag in tags:
        if not (found := re.fullmatch(rf"({word})(?:=({word})?)?", tag)):
            fix = "Write KEY or KEY=VALUE, each up to 63 letters and digits, with -, _ or . only inside."
            raise refusal("--tag", f"{show(tag)} is not a tag.", fix)
        parsed[found[1]] = found[2] or ""
    return parsed


def make(job: Job, launcher: str = "local", output: str | Path | None = None, retries: int = RETRIES) -> Plan:
    assert job.recipe and job.target, "a bare command line can be checked but not run"
    framework = frameworks.load(job.framework)
    parts = fingerprint.parts(job)
    run_id = new_id(str(job.recipe))
    needs_token = ["HF_TOKEN"] if job.model.gated else []
    return Plan(
        id=run_id,
        recipe=str(job.recipe),
        target=job.target,
        framework=job.framework,
        fingerprint=hashing.of_value(parts),
        fingerprint_parts=parts,
        commit=_commit(job.recipe.entry.folder),
        conditions_hash=conditions.digest(job),
        code_hash=bundle.digest(job.code_files),
        hardware=job.hardware.name,
        nodes=job.hardware.nodes,
        image={"name": str(job.image), "python": job.image.python, "lock_hash": job.image.lock_hash},
        model=str(job.model),
        data=str(job.data),
        hparams=job.settings.nested(),
        command=framework.command(job),
        environment=_QUIET | dict(framework.environment(job)),
        image_environment=dict(job.image.container.environment),
        secrets=sorted({*job.recipe.secrets, *needs_token}),
        selection=asdict(job.selection),
        launcher=launcher,
        retries=retries,
        output="",
        folder=Path(),
    ).at(output or (framework.configured_io(job).output or Path("runs")) / run_id)


def _commit(folder: Path) -> str | None:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        # An installed recipe may lie inside some repository's virtual environment without belonging to it.
        git("ls-files", "--error-unmatch", "recipe.yaml")
        return git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    except (OSError, subprocess.CalledProcessError):
        return None
