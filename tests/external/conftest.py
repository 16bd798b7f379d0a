"""Tests on files that are not ours to commit: GSM8K, KubeRay's API, and public runs' settings and logs."""

import pytest

from support import ROOT


@pytest.fixture(scope="session")
def shared():
    """The folder of outside files, which lies beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.fail(f"tests/external needs the outside files in {folder}.", pytrace=False)
    return folder
