import json
from html.parser import HTMLParser

import pytest

from rl_trainer import metrics
from support import logs, stand_in

MARKUP = "</script><img src=x onerror='alert(1)'>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts = [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if traces := dict(attributes).get("data-traces"):
            self.charts[self.text[-1]] = json.loads(traces)

    def handle_data(self, data):
        if data.strip() and self.tags[-1][0] not in ("script", "style"):
            self.text.append(data)


@pytest.fixture
def run(cli, repository, monkeypatch):
    stand_in.install(repository, monkeypatch)
    assert cli("tiny", "--output", "run").status == 0
    return repository / "run"


def test_a_finished_run_has_a_page_that_loads_nothing(run):
    page = Page(run / "report.html")
    assert page.charts["Reward"][0]["y"] == [0.1, 0.2, 0.3, 0.4]
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & attributes.keys()]


def test_runs_and_logs_stand_side_by_side(cli, repository, run):
    assert cli("tiny", "--output", "other", "actor_rollout_ref.actor.optim.lr=0.125").status == 0
    log = logs.write(repository / "verl.log", logs.step(1), logs.step(2, reward="nan", actor__kl_loss=0.5))
    assert cli("report", run, "other", log, "--json").json == {"report": str(repository / "report.html")}
    page = Page(repository / "report.html")
    assert [trace["y"][-1] for trace in page.charts["Reward"]] == [0.4, 0.4, None]
    assert len({trace["line"]["color"] for trace in page.charts["Reward"]}) == 3
    assert page.charts["KL from the reference"][0]["x"] == [2]
    assert "0.125" in page.text and "trainer.save_freq" not in page.text


def test_markup_stays_text_wherever_a_user_can_put_it(cli, repository, run):
    metrics.log_samples(4, [1.0], lambda _: (f"prompt {MARKUP}", f"response {MARKUP}\ud800"), run)
    metrics.log_validation(4, {"reward": 1.0, MARKUP: 0.5}, run)
    log = logs.write(repository / "<img src=x>.log", logs.steps(2), logs.traceback(f"KeyError: {MARKUP}"))
    assert cli("report", run, log).status == 0
    page = Page(repository / "report.html")
    tags = [tag for tag, _ in page.tags]
    assert ("img" in tags, tags.count("script")) == (False, 2)
    assert {f"prompt {MARKUP}", f"response {MARKUP}?", f"KeyError: {MARKUP}", log.name} < set(page.text)
    assert not [trace for traces in page.charts.values() for trace in traces if "<" in trace["name"]]


def test_a_report_overwrites_nothing_but_a_page(cli, repository):
    log = logs.write(repository / "verl.log", logs.steps(2))
    assert cli("report", log, "--output", log).status == 2
    assert "step:2" in log.read_text()


def test_samples_are_the_best_the_median_and_the_worst_and_are_rewound(tmp_path):
    for step in (1, 2):
        metrics.log_samples(
            step, [0.5, 0.0, 1.0, 0.7, 0.2], lambda index: (str(index), "a" * 9000 + "z"), tmp_path
        )
    metrics.rewind(1, tmp_path)
    (line,) = metrics.read(tmp_path / metrics.SAMPLES)
    assert [(each["prompt"], each["reward"]) for each in line["samples"]] == [
        ("2", 1.0),
        ("0", 0.5),
        ("1", 0.0),
    ]
    assert len(response := line["samples"][0]["response"]) < 4100 and response.endswith("z")
