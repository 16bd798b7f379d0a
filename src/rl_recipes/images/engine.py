"""The connection to a Docker engine, with its errors and its progress in plain words."""

import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from requests import RequestException
from urllib3.exceptions import HTTPError

from rl_recipes.base import console
from rl_recipes.base.problems import Problem, Refused, refusal

_CONNECT_S = 10
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BOOKKEEPING = re.compile(r" ---> (?!Using cache)|Remov\w+ intermediate container")


class EngineFailure(Refused):
    """The input was fine, and the engine could not do the work."""


def failure(key: str, message: str, fix: str) -> EngineFailure:
    return EngineFailure(Problem(key=key, message=message, fix=fix))


@contextmanager
def connect() -> Iterator[docker.APIClient]:
    """Yield a client of the Docker engine, and turn its errors into refusals."""
    try:
        api = docker.from_env(timeout=_CONNECT_S).api
    except DockerException as error:
        address = os.environ.get("DOCKER_HOST") or "the default socket"
        if "Permission denied" in str(error):
            fix = "Join the docker group, or point DOCKER_HOST at an engine of your own."
            raise refusal("docker", f"You may not use the Docker engine at {address}.", fix) from None
        fix = "Start one or set DOCKER_HOST. `--on local` trains without Docker."
        raise refusal("docker", f"No Docker engine answers at {address}.", fix) from None
    # The engine is silent for minutes while it stores a layer of several gigabytes.
    api.timeout = None  # type: ignore[assignment]
    try:
        with closing(api):
            yield api
    except APIError as error:
        message = f"The engine says: {error.explanation}"
        raise failure("docker", message, "Mend that, and run the same command again.") from None
    except (DockerException, RequestException, HTTPError) as error:
        raise failure("docker", f"The call to the engine failed: {error}", "Check that it runs.") from None


def inspect(api: docker.APIClient, reference: str) -> dict[str, Any] | None:
    try:
        return dict(api.inspect_image(reference))
    except NotFound:
        return None


def layers_gib(api: docker.APIClient, reference: str) -> list[float]:
    """Return the sizes of the layers that hold a megabyte or more, from the base up."""
    sizes = (step["Size"] for step in reversed(api.history(reference)))
    return [round(size / 2**30, 3) for size in sizes if size >= 2**20]


def add_tag(api: docker.APIClient, reference: str, tagged: str) -> None:
    repository, _, tag = tagged.rpartition(":")
    api.tag(reference, repository, tag)


def follow(events: Iterable[dict[str, Any]], key: str, fix: str) -> dict[str, Any]:
    """Show a build, push or pull as it goes, and return the facts that it ends with."""
    facts: dict[str, Any] = {}
    layers: dict[str, str] = {}
    unfinished = ""
    for event in events:
        if reason := event.get("error", "").strip():
            # The engine quotes a failed step whole, and that step's output is already on the screen.
            message = "A build step failed; its output is above." if "non-zero code" in reason else reason
            raise failure(key, message, fix)
        facts |= event.get("aux", {})
        *lines, unfinished = (unfinished + _COLOUR.sub("", event.get("stream", ""))).split("\n")
        for line in (line.rstrip().rpartition("\r")[2] for line in lines):
            if line and not _BOOKKEEPING.match(line):
                console.say(textwrap.shorten(line, 110) if line.startswith("Step ") else line)
        if (status := event.get("status")) and layers.get(layer := event.get("id", "")) != status:
            layers[layer] = status
            console.say(f"{layer}: {status}" if layer else status)
    return facts
