"""What differs between the places where recipes run: a flag, or else a variable, or else the site file."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from rl_recipes import formats
from rl_recipes.base import leaks
from rl_recipes.base.documents import Document, expanded
from rl_recipes.base.problems import Problem, refusal, refuse_errors

_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|KEY)$")

FILE = "site.yaml"


class Setting(NamedTuple):
    about: str
    pattern: str
    example: str


_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
# All of these are stored in the run's record, so none may hold credentials or a query.
SETTINGS = {
    "project": Setting("The Google Cloud project.", r"[a-z0-9][a-z0-9.:-]*", "my-project"),
    "zone": Setting("The cluster's zone.", _LABEL, "us-central1-a"),
    "cluster": Setting("The cluster's name, or its kubeconfig context.", r"\w[\w.:/@-]*", "training"),
    "namespace": Setting("The Kubernetes namespace.", _LABEL, "rl-team"),
    "queue": Setting("A Kueue LocalQueue.", _LABEL, "gpu-queue"),
    "registry": Setting(
        "Where images are pushed and looked for.",
        r"[a-z0-9][a-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*",
        "ghcr.io/me",
    ),
    "address": Setting(
        "Ray's dashboard, or Iris's controller.",
        r"https?://([\w.-]+|\[(?!.*:::)[0-9a-f]*:[0-9a-f:]+\])(:\d{1,5})?(/[\w./~-]*)?",
        "http://127.0.0.1:8265",
    ),
    "bucket": Setting(
        "Holds the runs that have no --output.",
        r"((s3|gs)://[\w.-]+|/[^/*?\[\]]+)(/[^/*?\[\]]+)*",
        "s3://my-bucket/runs",
    ),
}
SWITCHES = ("allow_dirty", "plain_secrets")
FLAGS = (*SETTINGS, "site", *SWITCHES)
_OF_ONE_CLUSTER = ("address", "cluster", "context", "plain_secrets")
"""A run that moves to another cluster leaves these behind."""


@dataclass(frozen=True, kw_only=True)
class Mount:
    path: str
    claim: str | None = None
    nfs: str | None = None
    host_path: str | None = None
    read_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Site:
    project: str | None = None
    zone: str | None = None
    cluster: str | None = None
    namespace: str | None = None
    queue: str | None = None
    registry: str | None = None
    address: str | None = None
    bucket: str | None = None

    # From the site file alone; formats/site.schema.json describes them.
    environment: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    kubernetes_secret: str | None = None
    image_pull_secret: str | None = None
    service_account: str | None = None
    scratch: str | None = None
    environments: str | None = None
    mounts: list[Mount] = field(default_factory=list)
    resources: dict[str, Any] = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    tolerations: list[dict[str, Any]] = field(default_factory=list)

    file: str | None = None
    user: str | None = None
    """Iris files jobs under a user's name. A run keeps it, so that a colleague finds the same job."""
    context: str | None = None
    """The kubeconfig's current one when a RayJob was planned, so that a later switch loses no job."""

    # From a flag alone, so that nobody's file can grant them.
    allow_dirty: bool = False
    plain_secrets: bool = False

    def require(self, launcher: str, *names: str) -> None:
        refuse_errors(missing(name, f"--on {launcher} needs it") for name in names if not getattr(self, name))

    def mount_of(self, path: str | Path) -> Mount | None:
        holders = [
            mount for mount in self.mounts if PurePosixPath(os.path.normpath(path)).is_relative_to(mount.path)
        ]
        return max(holders, key=lambda mount: len(mount.path), default=None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, tree: Mapping[str, Any]) -> "Site":
        known = {each.name: tree[each.name] for each in fields(cls) if each.name in tree}
        known["mounts"] = [Mount(**mount) for mount in tree.get("mounts", ())]
        return cls(**known)


def missing(name: str, why: str) -> Problem:
    fix = f"Pass --{name}, set RECIPE_{name.upper()}, or write `{name}: {SETTINGS[name].example}` in {FILE}."
    return Problem(key=f"--{name}", message=f"It is not set, and {why}.", fix=fix)


def document(path: str | Path | None = None) -> Document | None:
    """The named site file, or else ./site.yaml if there is one."""
    if not (named := path or os.environ.get("RECIPE_SITE")):
        return formats.load(Path(FILE).absolute(), "site") if Path(FILE).exists() else None
    if not (file := expanded(named).absolute()).is_file():
        raise refusal("--site" if path else "RECIPE_SITE", f"There is no file {named}.", "Correct the path.")
    return formats.load(file, "site")


def scalar(name: str, setting: Setting, flag: str | None, file: Document | None) -> str | None:
    variable = f"RECIPE_{name.upper()}"
    sources = [(flag, f"--{name.replace('_', '-')}", None), (os.environ.get(variable), variable, None)]
    sources += [(file.tree.get(name), name, file.origin(name))] if file else []  # type: ignore[list-item]
    for value, key, origin in sources:
        if value := str(value or "").rstrip("/"):
            if not re.fullmatch(setting.pattern, value):
                fix = f"Write it like {setting.example}, with no credentials."
                raise refusal(key, "This value is not valid.", fix, origin)
            return value
    return None


def load(flags: Mapping[str, Any], recorded: Mapping[str, Any] | None = None) -> Site:
    """`recorded` is the site of a run that is being resumed, and holds wherever nothing else is said."""
    file = document(flags.get("site"))
    told = {name: scalar(name, setting, flags.get(name), file) for name, setting in SETTINGS.items()}
    tree = dict(recorded or {})
    if any(told[name] not in (None, tree.get(name)) for name in ("address", "cluster")):
        tree = {name: value for name, value in tree.items() if name not in _OF_ONE_CLUSTER}
    tree |= (_file_settings(file) if file else {}) | {name: value for name, value in told.items() if value}
    return Site.from_json(tree | {name: True for name in SWITCHES if flags.get(name)})


def _file_settings(file: Document) -> dict[str, Any]:
    tree = {name: value for name, value in file.tree.items() if name not in SETTINGS}
    for name, value in tree.get("environment", {}).items():
        names_a_secret = leaks.is_secret(name, value) or _SECRET_NAME.search(name)
        has_credentials = re.search(r"https?://[^/@]*@|://[^/@]*:[^/@]*@", str(value))
        if names_a_secret or has_credentials or name in tree.get("secrets", ()):
            key = f"environment.{name}"
            message = "This looks like a secret, and these variables are stored and sent in plain text."
            raise refusal(key, message, "List its name under `secrets` instead.", file.origin(key))
        tree["environment"][name] = str(value)
    for mount in tree.get("mounts", ()):
        mount["path"] = os.path.normpath(mount["path"])
        if len({"claim", "nfs", "host_path"} & set(mount)) > 1:
            message = f"{mount['path']} has more than one source."
            raise refusal("mounts", message, "Give one of claim, nfs and host_path.", file.origin("mounts"))
    return tree | {"file": str(file.path)}
