"""The interface of a launcher whose trainers run on other machines, and what those launchers share.

Such a launcher only starts, finds and stops a job. What the job runs is `rl_trainer.remote`, and all that it
produces comes back through the run's output.
"""

import importlib
import io
import re
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

from rl_recipes.base import hashing
from rl_recipes.base.problems import Problem, Refused, refusal
from rl_recipes.formats.site import Site
from rl_recipes.runs.plan import CODE, Plan

if TYPE_CHECKING:
    from rl_recipes.images import Image

PATIENCE_S = 15
"""For one answer of a cluster."""

UNPUSHED = "unpushed"
"""The key of `plan.image` that stands in for `reference` in a dry run."""

OF_KUBERNETES = ("queue", "tolerations", "node_selector", "service_account")

T = TypeVar("T")


@dataclass(frozen=True)
class Seen:
    """A job, as its engine sees it. `stopped` is somebody's decision, and `failed` any other bad end."""

    state: Literal["absent", "waiting", "running", "succeeded", "failed", "stopped"]
    message: str = ""
    oom_killed: bool = False

    @property
    def is_live(self) -> bool:
        return self.state in ("waiting", "running")


class Cluster(Protocol):
    def settle(self, site: Site) -> Site:
        """The site with what follows from it. It is refused if a setting is missing."""

    def container(self, site: Site, image: "Image") -> str | None:
        """The image's variant that the job runs in: "" for the image itself, None for none of ours."""

    def check(self, plan: Plan) -> Iterable[Problem]:
        """Why this engine cannot run the plan, found with no network."""

    def manifest(self, plan: Plan, job: str) -> dict[str, Any]:
        """What `submit` sends, made with no network and no SDK, and with no secret's value."""

    def preflight(self, plan: Plan) -> Iterable[Problem]:
        """What the cluster itself says against the plan: access, capacity and secrets."""

    def submit(self, plan: Plan, job: str) -> None:
        """Start the job under this name. The engine refuses a name that it has."""

    def status(self, site: Site, job: str) -> Seen: ...

    def logs(self, site: Site, job: str) -> str:
        """The end of the engine's own log, for a job that failed before it could write to the output."""

    def cancel(self, site: Site, job: str) -> None:
        """Stop the job, if it is live."""


def load(name: str) -> Cluster:
    return cast(Cluster, importlib.import_module(f"rl_recipes.launchers.{name}"))


def site_of(plan: Plan) -> Site:
    return Site.from_json(plan.site)


def job_name(plan: Plan, number: int) -> str:
    """The same for whoever submits this attempt, so that the engine takes it only once."""
    recipe = re.sub(r"[^a-z0-9]+", "-", plan.recipe.partition("@")[0].lower()).lstrip("0123456789-")
    return f"{recipe[:24].strip('-') or 'run'}-{hashing.of_value(plan.output)[:10]}-{number}"


def python(plan: Plan) -> str:
    """The trainer's interpreter on a node."""
    return f"{plan.image['environment']}/bin/python" if "environment" in plan.image else "python3"


def image(plan: Plan) -> str | None:
    """By digest. Only a dry run shows a tag, where the image has yet to be pushed."""
    return plan.image.get("reference") or plan.image.get(UNPUSHED)


def short_of_nodes(plan: Plan, fitting: int) -> Problem:
    """A warning, since a cluster may grow to fit a waiting job."""
    needs = "{cpu} CPUs, {memory_gib} GiB of memory and {disk_gib} GiB of disk".format(**plan.resources)
    devices = "" if plan.hardware == "cpu" else f"{plan.hardware}, "
    message = f"The job needs {plan.nodes} node(s) with {devices}{needs}, and the cluster now has {fitting}."
    fix = "It waits unless the cluster adds some. `resources` in the site file sets what a node needs."
    return Problem(key="capacity", message=message, fix=fix, severity="warning")


def code_archive(plan: Plan) -> bytes:
    """The run's own `rl_trainer`, with which a node begins. Equal code gives equal bytes."""
    archive, code = io.BytesIO(), plan.folder / CODE
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in sorted((code / "rl_trainer").rglob("*.py")):
            entry = zipfile.ZipInfo(path.relative_to(code).as_posix())
            zipped.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def unused(plan: Plan, *names: str) -> Iterator[Problem]:
    """Warns of the site's settings that this engine has no place for."""
    if given := [name for name in names if plan.site.get(name)]:
        message = f"--on {plan.launcher} does not use {', '.join(given)}."
        yield Problem(
            key="site", message=message, fix="The cluster's own setup decides that.", severity="warning"
        )


def within(seconds: float, action: Callable[[], T]) -> T:
    """For a client that would retry for many minutes. Raises TimeoutError, and leaves the call behind."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future.result(seconds)


def no_sdk(launcher: str, needs: str = "") -> Refused:
    fix = f"Install rl-recipes with its `{launcher}` extra{needs}: pip install '.[{launcher}]'."
    return refusal("--on", f"The client for {launcher} is not installed.", fix)
