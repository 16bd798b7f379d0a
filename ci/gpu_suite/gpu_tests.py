"""Finds and runs the tests that CI skips, by the reason that they give."""

from collections import Counter
from typing import Any

import pytest

from gpu_suite import ROOT

REASON = "needs a GPU"


class Selection:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [
            item
            for item in items
            if any(mark.kwargs.get("reason") == REASON for mark in item.iter_markers("skipif"))
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome


def run(*, on_gpu: bool) -> dict[str, Any]:
    """On a CPU they must be found and import, and are then skipped."""
    files = [
        str(path) for path in sorted(ROOT.glob("tests/trainer/**/test_*.py")) if REASON in path.read_text()
    ]
    if not files:
        return {"state": "failed", "reason": f"No test is skipped with the reason {REASON!r}."}
    selection = Selection()
    status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *files], plugins=[selection])
    counts = Counter(selection.outcomes.values())
    passed = status == pytest.ExitCode.OK and not (on_gpu and counts["skipped"])
    state = ("passed" if counts["passed"] else "skipped") if passed else "failed"
    reason = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "pytest found no test."
    return {"state": state, "reason": reason, "tests": selection.outcomes}
