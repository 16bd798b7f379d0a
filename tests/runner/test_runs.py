"""A run's life, with a stand-in for the trainer. tests/e2e repeats the main paths with real ones."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from rl_recipes.inputs.data import text
from support import stand_in
from support.real import RECIPE
from support.stand_in import processes_in, start, steps, wait_for

HANG_AT_3 = "step == 3 and attempt == 0 and time.sleep(300)"


@pytest.fixture
def recipe(repository, monkeypatch):
    return stand_in.install(repository, monkeypatch)


@pytest.fixture
def run(recipe, repository):
    return repository / "out"


def record(run):
    return json.loads((run / "run.json").read_text())


def hung(run, monkeypatch):
    monkeypatch.setenv("STAND_IN", HANG_AT_3)
    runner = start("tiny", "--output", run)
    wait_for(lambda: steps(run) == [1, 2])
    return runner


def test_a_run_shows_progress_and_leaves_a_record_and_no_process(cli, run):
    result = cli("tiny", "--output", run)
    assert result.status == 0
    assert "step 4/4  reward 0.400  1 tokens/s" in result.err
    assert "out/checkpoints/global_step_4" in result.out
    saved = record(run)
    assert (saved["format_version"], saved["state"]) == (1, "succeeded")
    assert saved["plan"]["fingerprint"] == cli("tiny", "--dry-run", "--json").json["fingerprint"]
    assert saved["inputs"]["train"]["rows"] == 1024
    assert not processes_in(run)
    assert [(row["id"], row["last_step"]) for row in cli("runs", "--json").json] == [(saved["id"], 4)]
    assert "step:4 - done" in cli("logs", saved["id"]).out


def test_the_images_variables_reach_the_trainer(cli, run, repository, monkeypatch):
    description = repository / "images/stand-in/v1/image.yaml"
    declared = {
        "OF_IMAGE": "image",
        "OF_BOTH": "image",
        "HF_HUB_OFFLINE": "0",
        "FOLDER": "/only/in/a/container",
    }
    description.write_text(json.dumps(json.loads(description.read_text()) | {"environment": declared}))
    monkeypatch.setenv("OF_BOTH", "caller")
    monkeypatch.setenv("STAND_IN", f"print([os.environ.get(name) for name in {list(declared)}])")
    assert cli("tiny", "--output", run).status == 0
    assert "['image', 'caller', '1', None]" in (run / "train.log").read_text()


def test_a_dry_run_writes_nothing(cli, recipe, repository):
    before = set(repository.rglob("*"))
    plan = cli("tiny", "--dry-run", "--json", "trainer.experiment_name='a b; $(c)'").json
    assert plan["hparams"]["trainer"]["experiment_name"] == "a b; $(c)"
    assert plan["command"][:3] == ["python", "-m", "verl.trainer.main_ppo"]
    assert set(repository.rglob("*")) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_runs_processes_and_no_others(run, monkeypatch, number):
    runner = hung(run, monkeypatch)
    with subprocess.Popen(["sleep", "300"], cwd=run) as bystander:
        try:
            runner.send_signal(number)
            assert runner.wait(60) == 1
            assert [process.pid for process in processes_in(run)] == [bystander.pid]
        finally:
            bystander.kill()
    assert (record(run)["state"], record(run)["checkpoint"]) == ("cancelled", "checkpoints/global_step_2")


def suspend(runner):
    """As Ctrl-Z does, and for longer than the runner waits between two looks at its trainer."""
    runner.send_signal(signal.SIGSTOP)
    time.sleep(1)


def test_a_suspended_runner_that_is_killed_and_continued_ends(run, monkeypatch):
    runner = hung(run, monkeypatch)
    try:
        time.sleep(1)
        suspend(runner)
        # Any thread may take a signal that is sent to the process, and only the main one was at risk.
        assert ctypes.CDLL(None).tgkill(runner.pid, runner.pid, signal.SIGTERM) == 0
        runner.send_signal(signal.SIGCONT)
        assert (runner.wait(60), record(run)["state"]) == (1, "cancelled")
    finally:
        runner.kill()


def test_cancel_reaches_a_suspended_runner(run, monkeypatch):
    runner = hung(run, monkeypatch)
    suspend(runner)
    cancelling = start("cancel", run, "--yes")
    try:
        assert (cancelling.wait(60), runner.wait(60), record(run)["state"]) == (0, 1, "cancelled")
    finally:
        runner.kill()
        cancelling.kill()


def test_a_closed_terminal_cancels_the_run(run, monkeypatch):
    monkeypatch.setenv("STAND_IN", HANG_AT_3)
    window, terminal = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    runner = subprocess.Popen(["setsid", "--ctty", RECIPE, "tiny", "--output", run], **streams)
    os.close(terminal)
    wait_for(lambda: os.read(window, 2**16) and steps(run) == [1, 2])
    os.close(window)
    runner.wait(60)
    assert (record(run)["state"], record(run)["checkpoint"]) == ("cancelled", "checkpoints/global_step_2")


def test_a_run_outlasts_the_reader_of_its_output(run):
    runner = start("tiny", "--output", run, stderr=subprocess.PIPE)
    runner.stderr.close()
    runner.wait(120)
    assert record(run)["state"] == "succeeded"


def test_a_killed_runner_takes_its_trainer_along_and_the_same_command_goes_on(cli, run, monkeypatch):
    runner = hung(run, monkeypatch)
    assert "A run is going on" in cli("tiny", "--output", run).err
    runner.kill()
    runner.wait()
    wait_for(lambda: not processes_in(run))
    assert cli("runs", "--json").json[0]["state"] == "interrupted"
    assert cli("tiny", "--output", run).status == 0
    assert steps(run) == [1, 2, 3, 4]
    assert record(run)["attempts"][-1]["resumed_from"] == "checkpoints/global_step_2"


def test_a_checkpoint_whose_step_was_never_logged_is_not_resumed_from(cli, run, monkeypatch):
    runner = hung(run, monkeypatch)
    runner.terminate()
    runner.wait()
    (run / "checkpoints/global_step_3/actor").mkdir(parents=True)
    (run / "checkpoints/latest_checkpointed_iteration.txt").write_text("3")
    assert cli("resume", run).status == 0
    assert steps(run) == [1, 2, 3, 4]


def test_detach_follow_and_cancel(cli, run, monkeypatch):
    monkeypatch.setenv("STAND_IN", HANG_AT_3)
    run_id = cli("tiny", "--output", run, "--detach", "--json").json["id"]
    follower = start("logs", "--follow", run_id, stdout=subprocess.PIPE, text=True)
    wait_for(lambda: steps(run) == [1, 2])
    for answer in (b"", b"n\n"):
        asking = start("cancel", run_id, stdin=subprocess.PIPE)
        asking.communicate(answer)
        assert asking.returncode == 2
    assert cli("runs", "--json").json[0]["state"] == "running"
    assert cli("cancel", run_id, "--yes", "--json").json["state"] == "cancelled"
    assert not processes_in(run)
    assert "step:2 - done" in follower.communicate(timeout=60)[0]


@pytest.mark.parametrize(
    ("fault", "status", "attempts", "kind"),
    [
        ("step == 3 and attempt == 0 and os.kill(os.getpid(), 9)", 0, 2, None),
        ("os.kill(os.getpid(), 9)", 1, 3, "preempted"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')", 1, 1, "gpu-oom"),
        ("raise KeyError('odd')", 1, 1, "other"),
    ],
)
def test_only_a_preemption_is_retried_and_not_for_ever(cli, run, monkeypatch, fault, status, attempts, kind):
    monkeypatch.setenv("STAND_IN", fault)
    result = cli("tiny", "--output", run, "--json")
    assert (result.status, len(result.json["attempts"])) == (status, attempts)
    assert (result.json["cause"] or {}).get("kind") == kind
    assert steps(run) == ([] if status else [1, 2, 3, 4])


def test_an_output_that_holds_something_else_is_left_alone(cli, run, repository):
    assert cli("tiny", "--output", run).status == 0
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    other = cli("tiny", "--output", run, "trainer.total_training_steps=5")
    assert other.status == 2
    assert "trainer.total_training_steps was 4 and is 5" in other.err
    assert cli("tiny", "--output", run).status == 0
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before

    (repository / "theirs/checkpoints").mkdir(parents=True)
    assert "holds checkpoints" in cli("tiny", "--output", "theirs").err


def test_resume_refuses_a_changed_recipe_and_rerun_needs_none(cli, recipe, run, repository, monkeypatch):
    monkeypatch.setenv("STAND_IN", "assert step < 3")
    assert cli("tiny", "--output", run).status == 1
    monkeypatch.delenv("STAND_IN")
    (recipe / "task.py").write_text((recipe / "task.py").read_text() + "# edited\n")
    refused = cli("resume", run)
    assert (refused.status, steps(run)) == (2, [1, 2])
    assert "the task changed" in refused.err

    shutil.rmtree(repository / "recipes")
    again = cli("rerun", run, "--output", "again", "--json").json
    assert again["state"] == "succeeded"
    assert again["id"] != record(run)["id"]
    assert (again["plan"]["fingerprint"], again["inputs"]) == (
        record(run)["plan"]["fingerprint"],
        record(run)["inputs"],
    )
    assert cli("resume", run).status == 0
    assert steps(run) == [1, 2, 3, 4]


def test_run_json_alone_is_enough_to_rerun_an_unchanged_recipe(cli, run, repository):
    assert cli("tiny", "--output", run, "trainer.experiment_name=mine").status == 0
    (repository / "kept").mkdir()
    shutil.move(run / "run.json", repository / "kept")
    again = cli("rerun", "kept", "--json").json
    assert (again["state"], again["plan"]["hparams"]["trainer"]["experiment_name"]) == ("succeeded", "mine")


def test_a_secret_reaches_the_trainer_and_no_file(cli, recipe, run, monkeypatch):
    description = json.loads((recipe / "recipe.yaml").read_text())
    (recipe / "recipe.yaml").write_text(json.dumps(description | {"secrets": ["JUDGE"]}))
    assert "JUDGE" in cli("tiny", "--output", run).err
    assert not run.exists()
    monkeypatch.setenv("JUDGE", "canary-4711")
    monkeypatch.setenv("STAND_IN", "print('key', os.environ['JUDGE'])")
    result = cli("tiny", "--output", run, "--json")
    assert "key <JUDGE>" in (run / "train.log").read_text()
    assert "canary-4711" not in result.text
    assert not [path for path in run.rglob("*") if path.is_file() and b"canary-4711" in path.read_bytes()]


def test_a_record_from_a_later_runner_is_refused_with_the_fix(cli, run):
    run.mkdir()
    (run / "run.json").write_text('{"format_version": 2}')
    assert "Upgrade rl-recipes" in cli("logs", run).err


def test_a_run_reads_its_data_file_once(cli, run, repository, monkeypatch):
    rows = (json.dumps({"prompt": f"What is {n}?", "answer": str(n)}) for n in range(64))
    (repository / "rows.jsonl").write_text("\n".join(rows))
    sniffed, encoding_of = [], text.encoding_of
    monkeypatch.setattr(text, "encoding_of", lambda path: sniffed.append(path.name) or encoding_of(path))
    assert cli("tiny", "--data", "rows.jsonl", "--output", run).status == 0
    assert sniffed == ["rows.jsonl"]
