"""Asks a registry whether it has an image, with no container engine on this machine."""

import re
from collections.abc import Iterator
from contextlib import suppress

import requests
from docker import auth
from docker.errors import DockerException

from rl_recipes.base.problems import Problem

_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
        "oci.image.manifest.v1",
        "oci.image.index.v1",
    )
)
_TIMEOUT_S = 4


def problems(reference: str) -> Iterator[Problem]:
    """Yield a problem unless the registry confirms that it has the image.

    Only a clear no is an error, since a cluster may reach a registry that this machine cannot.
    """
    try:
        status = _head(reference)
    except (requests.RequestException, DockerException, ValueError, KeyError):
        status = None
    if status == 404:
        message = f"The registry does not have {reference}."
        yield Problem(key="image", message=message, fix="Push the image again.")
    elif status != 200:
        why = f"answers {status}" if status else "is out of reach"
        message = f"{reference} is not confirmed: the registry {why}."
        fix = "The cluster must be able to pull it."
        yield Problem(key="image", message=message, fix=fix, severity="warning")


def _head(reference: str) -> int:
    """Ask the registry for the image's manifest, logging in if it demands that, and return the status."""
    repository, _, digest = reference.partition("@")
    index, name = auth.resolve_repository_name(re.sub(r":[^/]*$", "", repository))
    host = index
    if index == auth.INDEX_NAME:
        host, name = "registry-1.docker.io", name if "/" in name else f"library/{name}"
    scheme = "http" if re.match(r"(localhost|127\.[\d.]+)(:|$)", host) else "https"  # As Docker has it.
    url, headers = f"{scheme}://{host}/v2/{name}/manifests/{digest}", {"Accept": _ACCEPT}
    answer = requests.head(url, headers=headers, timeout=_TIMEOUT_S)
    if answer.status_code != 401:
        return answer.status_code
    login, challenge = _login(index), answer.headers.get("WWW-Authenticate", "")
    if not challenge.lower().startswith("bearer"):
        return requests.head(url, headers=headers, auth=login, timeout=_TIMEOUT_S).status_code
    asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    granted = requests.get(asked.pop("realm"), params=asked, auth=login, timeout=_TIMEOUT_S)
    if not granted.ok:
        return 401
    headers["Authorization"] = f"Bearer {granted.json().get('token') or granted.json()['access_token']}"
    return requests.head(url, headers=headers, timeout=_TIMEOUT_S).status_code


def _login(index: str) -> tuple[str, str] | None:
    """Return the name and password from `docker login`. Credential helpers capitalise the keys."""
    with suppress(DockerException, KeyError):
        login = auth.load_config().resolve_authconfig(index) or {}
        found = {key.lower(): value for key, value in login.items()}
        return found["username"], found["password"]
    return None
