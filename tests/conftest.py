import pytest

from support import ROOT

try:
    from hypothesis import settings
except ModuleNotFoundError:  # Inside a trainer's environment.
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

pytest_plugins = ["support.fixtures"]


@pytest.fixture(scope="session")
def shared():
    """Outside data that is not part of the repository: GSM8K, and settings and logs from public runs."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"needs the outside data in {folder}")
    return folder
