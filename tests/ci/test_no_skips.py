"""A test that skips fails the run, except in tests/trainer."""

import os
import subprocess
import sys

from support import ROOT

WAYS_TO_SKIP = {
    "call": "def test_it(): pytest.skip('no data')",
    "mark": "@pytest.mark.skipif(True, reason='no tool')\ndef test_it(): pass",
    "module": "pytest.importorskip('a_missing_module')",
}


def test_every_way_to_skip_fails_outside_the_trainers_tests(tmp_path):
    for folder in ("unit", "trainer"):
        (tmp_path / "tests" / folder).mkdir(parents=True)
        for way, source in WAYS_TO_SKIP.items():
            (tmp_path / "tests" / folder / f"test_{folder}_{way}.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-p", "support.no_skips", "--continue-on-collection-errors"]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert "1 failed, 3 skipped, 2 errors" in done.stdout
    assert "no data\nNo test may skip" in done.stdout
