"""How `ci/gpu` survives a bad case and merges its results. `ci/gpu rehearse` runs the cases themselves."""

import importlib
import os

import pytest

from support import ROOT

WORKER = """
import json, os, sys, time
with os.fdopen(int(sys.argv[1]), "w") as answers:
    for line in sys.stdin:
        kind = json.loads(line)["kind"]
        if kind == "crash":
            os._exit(3)
        if kind == "hang":
            time.sleep(600)
        fatal = {"fatal": True, "reason": "No GPU."} if kind == "fatal" else {}
        print(json.dumps({"state": "passed", "process": os.getpid(), **fatal}), file=answers, flush=True)
"""


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "ci")
    return importlib.import_module("gpu_suite.runner")


@pytest.fixture
def results(runner):
    return runner.results


@pytest.fixture
def take(runner, tmp_path):
    """Runs cases of these kinds in a worker that needs no torch."""
    (tmp_path / "gpu_suite").mkdir()
    (tmp_path / "gpu_suite/__init__.py").touch()
    (tmp_path / "gpu_suite/worker.py").write_text(WORKER)

    def run(*kinds):
        cases = [{"name": f"{n} {kind}", "kind": kind, "process": "one"} for n, kind in enumerate(kinds)]
        variables, about = os.environ | {"PYTHONPATH": str(tmp_path)}, {"started": "1", "kind": "cuda"}
        unfinished = runner.run_cases({"part": cases}, variables, about, tmp_path / "results.json")
        return unfinished, runner.results.load(tmp_path / "results.json")["cases"]

    return run


def test_a_crash_costs_only_its_own_case(take):
    unfinished, cases = take("sound", "sound", "crash", "sound")
    assert unfinished == ["2 crash"]
    assert cases["2 crash"]["reason"] == "Its process ended with status 3."
    assert cases["0 sound"]["process"] == cases["1 sound"]["process"] != cases["3 sound"]["process"]


def test_a_case_that_hangs_is_ended(take, runner, monkeypatch):
    monkeypatch.setattr(runner, "CASE_SECONDS", 0.1)
    unfinished, cases = take("hang")
    assert unfinished == ["0 hang"]
    assert "did not end" in cases["0 hang"]["reason"]


def test_a_case_that_there_is_no_time_for_is_named_and_not_recorded(take, runner, monkeypatch):
    monkeypatch.setattr(runner, "PART_SECONDS", 0)
    assert take("sound") == (["0 sound"], {})


def test_a_machine_that_can_run_nothing_ends_the_run_and_keeps_what_was_done(take, results, tmp_path):
    with pytest.raises(SystemExit, match="No GPU"):
        take("sound", "fatal", "sound")
    assert list(results.load(tmp_path / "results.json")["cases"]) == ["0 sound"]


def test_an_unknown_name_lists_the_cases(runner):
    parts = {"step": [{"name": "ours"}], "heads": [{"name": "ours"}]}
    assert runner.select_cases(parts, ["step"]) == {"step": [{"name": "step/ours"}], "heads": []}
    with pytest.raises(SystemExit, match="heads/ours"):
        runner.select_cases(parts, ["stpe"])


def of_run(started, figures, kind="cuda"):
    cases = {name: {"state": "passed", "run": started, "figures": each} for name, each in figures.items()}
    return {"runs": {started: {"started": started, "kind": kind}}, "cases": cases}


def test_the_later_outcome_stays_and_times_of_two_runs_give_no_ratio(results, tmp_path):
    earlier = of_run("1", {"step/ours": {"seconds": 2}, "step/quickstart": {"seconds": 5}})
    later = of_run("2", {"step/ours": {"seconds": 1}})
    assert results.add(tmp_path / "a.json", earlier)["summary"]["trainer_speed_over_quickstart"] == 2.5
    merged = results.add(tmp_path / "b.json", later, earlier)
    assert [case["run"] for case in merged["cases"].values()] == ["2", "1"]
    assert "trainer_speed_over_quickstart" not in merged["summary"]


def test_the_allowances_come_from_each_cases_highest_phase(results, tmp_path):
    phases = {
        "actor update": {"traced": 100, "tensors": 104, "reserved": 110, "outside": 2**29},
        "weight sync": {"traced": 10, "tensors": 10, "reserved": 110, "outside": 2**30},
    }
    summary = results.add(tmp_path / "a.json", of_run("1", {"memory/x": {"phases": phases}}))["summary"]
    assert summary["allowances"] == {"CONTEXT_gib": 1, "FRAGMENTATION": 0.1}
    assert summary["trace_error"] == [-0.0385, 0]


def test_a_rehearsal_does_not_join_a_gpus_results(results, tmp_path):
    results.add(tmp_path / "a.json", of_run("1", {"checks/x": {}}))
    with pytest.raises(SystemExit, match="rehearsal"):
        results.add(tmp_path / "a.json", of_run("2", {"checks/x": {}}, kind="cpu"))
