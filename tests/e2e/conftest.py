"""Fixtures that several end-to-end test files use."""

import os
import subprocess

import docker
import pytest

from support import ROOT

SITE = ["DOCKER_HOST", "RECIPE_REGISTRY", "RECIPE_BASE_IMAGE", "RECIPE_APT_MIRROR", "RECIPE_BUILD_NETWORK"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A client of a real Docker engine. It starts ci/with-docker, unless the tests already run under it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECIPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RECIPE_DOCKER_NETWORK", "none")
        if "/stand-in@" in os.environ.get("RECIPE_BASE_IMAGE", ""):
            yield docker.from_env(timeout=None)
            return
        command = [ROOT / "ci/with-docker", "sh", "-c", 'printenv "$@" && cat', "-", *SITE]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as servers:
            for name in SITE:
                patch.setenv(name, servers.stdout.readline().strip())
                assert os.environ[name], "ci/with-docker did not start"
            yield docker.from_env(timeout=None)
