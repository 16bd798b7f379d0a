"""A pytest plugin that turns a skip into a failure, so that a passing run has run everything."""

import pytest

MAY_SKIP = (
    "tests/trainer/",  # A few need a GPU or a CUDA image, and ci/gpu and ci/full run those.
    "tests/e2e/test_reference_curves.py",  # Another processor may sample another token at the first step.
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and not report.nodeid.startswith(MAY_SKIP):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = (
            f"{reason}\nNo test may skip. CONTRIBUTING.md says where one with special needs goes."
        )
    return report
