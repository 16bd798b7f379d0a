"""The dashboard in headless Chromium, from a file and with only loopback."""

import re
import shutil
import subprocess

import pytest

from rl_recipes.tools.bench import results
from support import bench, real


def browse(page, profile):
    """The page once its scripts have finished, and all that it wrote to the console."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "ci/setup installs Chromium"
    flags = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"),
        *(
            f"--user-data-dir={profile}",
            "--enable-logging=stderr",
            "--virtual-time-budget=60000",
            "--dump-dom",
        ),
    ]
    command = real.offline(browser, *flags, page.as_uri())
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    # The browser's own interface is made of pages too, and they write to the same log.
    lines = [line for line in done.stderr.splitlines() if ":CONSOLE" in line and "source: chrome" not in line]
    return done.stdout.partition("<script>")[0], lines


def write(repository, count):
    results.write(repository / results.FOLDER / "made-up.jsonl", bench.many(count))
    real.recipe("dashboard", cwd=repository)
    return repository / "site/index.html"


@pytest.mark.parametrize("count", [1, pytest.param(5000, marks=pytest.mark.full)])
def test_every_chart_is_drawn_with_nothing_on_the_console(repository, count):
    page, console = browse(write(repository, count), repository / "profile")
    assert console == []
    assert '<body class="drawn">' in page
    charts = page.split('<div class="chart')[1:]
    assert len(charts) >= 4 * min(count, 10)
    assert all(re.search(r'<path class="(point|js-line)"|<g class="point"', chart) for chart in charts)
    assert ("fill: rgb(213, 94, 0)" in page) == (count > 1), "the marks of regressions"
    assert not re.findall(r'\b(?:src|href)="(?!data:|#)', page)


def test_an_error_or_a_request_would_reach_the_console(repository):
    page = write(repository, 1)
    request = '<img src="http://127.0.0.1:9/x.png">'
    page.write_text(
        page.read_text().replace("<body>", f"<body>{request}").replace("data-chart='{", "data-chart='", 1)
    )
    _, console = browse(page, repository / "profile")
    assert any("x.png" in line for line in console) and any("SyntaxError" in line for line in console)
