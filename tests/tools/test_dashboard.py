"""What the dashboard says. tests/e2e/test_dashboard.py has it drawn by a browser."""

import html
import json
import re
import shutil
from dataclasses import replace

import pytest

from rl_recipes.estimates.benchmarks import Goal
from rl_recipes.jobs import fingerprint, selection
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools import evidence
from rl_recipes.tools.bench import results
from rl_recipes.tools.bench.results import Comparison
from support import ROOT
from support.bench import result

MARKUP = "</script><img src=x onerror='alert(1)'>"


@pytest.fixture
def page(cli, repository):
    """Writes the dashboard of a repository that has one recipe with no evidence, and returns its body."""
    ignore = shutil.ignore_patterns("evidence.json")
    shutil.copytree(
        ROOT / "recipes/verl-gsm8k-ppo/v1", repository / "recipes/verl-gsm8k-ppo/v1", ignore=ignore
    )

    def write(*history):
        results.write(repository / results.FOLDER / "a.jsonl", history)
        assert cli("dashboard", "--json").json["results"] == len(history)
        return (repository / "site/index.html").read_text().partition("<body>")[2].partition("<script>")[0]

    return write


def traces(body):
    return [trace for chart in re.findall(r"data-chart='(.*?)'", body) for trace in json.loads(chart)["data"]]


def job(target):
    return selection.resolve(Selection("verl-gsm8k-ppo@v1", target))


def test_with_no_results_it_shows_estimates_and_claims_no_measurement(page):
    body = page()
    assert {trace["name"] for trace in traces(body)} == {"estimated"}
    assert (body.count("speed not measured"), body.count("not measured against verl")) == (3, 2)
    assert "Nothing has been measured" in body


def test_each_method_looks_different(cli, repository):
    assert cli("dashboard").status == 0  # With no ./recipes, of the shipped ones.
    text = (repository / "site/index.html").read_text().partition("<script>")[0]
    looks = {
        trace["name"]: json.dumps(trace["marker"]) for trace in traces(text) if trace.get("type") == "bar"
    }
    assert len(set(looks.values())) == len(looks)
    assert {"traced", "compiled"} <= looks.keys()


def test_regressions_and_failures_are_marked_where_they_happened(page):
    failed = replace(result(2, failure="host-oom: no room"), figures={})
    body = page(result(0), result(1, figures={"relative": 25}), failed, result(3))
    marks = {(trace["name"], *trace["x"]) for trace in traces(body) if trace.get("mode") == "markers"}
    assert marks == {("regressed", 1), ("failed", 2)}
    assert "went from 50 to 25" in body and "host-oom: no room" in body


def test_the_matrix_takes_only_figures_of_the_target_as_it_is_now(page):
    old = result(hardware="l4x1", figures={"tokens_per_s": 4321})
    assert "4,321 tokens/s, measured" not in page(old)
    now = replace(old, fingerprint=fingerprint.of(job("l4x1")))
    compared = Comparison.of(
        Goal(rival="verl's quickstart settings", figure="steps_per_hour", ratio=1.5), [6], [5]
    )
    trained = replace(now, benchmark="training", figures={"device_gib": 21.5}, comparison=compared)
    body = html.unescape(page(now, trained))
    assert "4,321 tokens/s, measured" in body and "21.5 of 22.0 GiB, 2% free" in body
    assert "1.20 × verl's quickstart settings (6 against 5 steps/h); goal at least 1.5, missed" in body


def test_a_stored_comparison_shows_although_its_rival_is_no_longer_run(page):
    compared = Comparison.of(Goal(rival="a former rival", figure="total_s", ratio=0.7), [6], [10])
    stored = result(benchmark="training", fingerprint=fingerprint.of(job("cpu")), comparison=compared)
    assert "0.60 × a former rival (6 against 10 s); goal at most 0.7, met" in page(stored)


def test_a_regression_stands_when_another_machine_reports_later(page):
    now = {"fingerprint": fingerprint.of(job("cpu"))}
    history = [replace(result(0), **now), replace(result(1, figures={"relative": 25}), **now)]
    body = page(*history, replace(result(2), machine="another", **now))
    assert "◆ failing" in body and "on another</div>" in body


def test_a_run_shows_with_its_curve(page):
    shipped = json.loads((ROOT / "recipes/verl-gsm8k-ppo/v1/evidence.json").read_text())["runs"]["cpu"]
    changes = {"fingerprint": "earlier", "curve": {"reward": {"1": 0.25, "2": 0.5}}}
    evidence.record(job("cpu"), evidence.RunEntry(**shipped | changes))
    body = page()
    assert "ran (stale)" in body
    assert [trace["y"] for trace in traces(body) if trace["name"] == "training"] == [[0.25, 0.5]]


def test_markup_stays_text(page):
    marked = result(
        machine=MARKUP, method=MARKUP, commit="<img>", phases={MARKUP: 1}, versions={MARKUP: MARKUP}
    )
    body = page(marked, replace(marked, failure=MARKUP, figures={}))
    assert "<img" not in body and "<img" not in json.dumps(traces(body))
    assert MARKUP in html.unescape(body)


def test_it_overwrites_only_its_own_page(cli, repository, page):
    page()
    (repository / "index.html").write_text("mine")
    assert (cli("dashboard", "--output", ".").status, (repository / "index.html").read_text()) == (2, "mine")
    assert cli("dashboard", "--results", "nowhere").status == 2
