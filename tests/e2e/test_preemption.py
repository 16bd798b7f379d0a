"""Real trainers that lose their machine, with their output on a real S3 server."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from rl_recipes.runs import buckets
from support import real, s3, stand_in, tiny
from support.stand_in import processes_in, wait_for

# Until the last attempt, scoring dawdles, so that a kill comes within a few steps on a machine of any speed.
TASK = tiny.TASK.replace("import itertools", "import itertools, os, time").replace(
    "    return sum(", "    time.sleep(float(os.environ.get('DAWDLE', 0)))\n    return sum("
)


def write_recipe(repository, framework, steps):
    real.python_of(f"{framework}-cpu@v1")
    keep = {"max_actor_ckpt_to_keep": 2, "max_critic_ckpt_to_keep": 2}
    hparams = {
        "verl": stand_in.HPARAMS
        | {"trainer": {"total_training_steps": steps, "save_freq": 1, "val_before_train": False, **keep}},
        "tunix": {
            "batch_size": 2,
            "grpo_config": {"num_generations": 2},
            "rollout_config": {"max_prompt_length": 16, "max_tokens_to_generate": 8},
            "rl_training_config": {"max_steps": steps, "checkpointing_options": {"save_interval_steps": 1}},
        },
    }
    tiny.write_recipe(repository, framework, hparams[framework], task=TASK)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3.serve(tmp_path_factory.mktemp("minio"), "runs") as running:
        yield running


def kill_everything(runner, folder):
    """As when a machine is taken away: nothing gets the chance to tidy up."""
    runner.kill()
    runner.wait()
    while processes := processes_in(folder):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def complete_steps(server, name):
    return json.loads(
        server.evaluate(f"[int(p.split('/')[-2]) for p in fs.glob('runs/{name}/uploads/*/complete')]")
    )


def saving(folder):
    """Whether a checkpoint is being written: verl's lacks its last file, and Orbax's has a temporary name."""
    unfinished = [
        path for path in folder.glob("checkpoints/global_step_*") if not (path / "data.pt").exists()
    ]
    return bool(unfinished or list(folder.glob("checkpoints/actor/*tmp*")))


@pytest.mark.full
@pytest.mark.parametrize("framework", ["tunix", "verl"])
def test_a_run_survives_being_killed_at_random_moments(server, repository, framework):
    kills = 10
    steps = 4 * kills + 4
    write_recipe(repository, framework, steps)
    name = f"{framework}-{kills}-{repository.parent.name}-{os.getpid()}"
    uri, draw = f"s3://runs/{name}", random.Random(kills)
    folder = buckets.local_folder(uri)
    moments = {
        "upload": lambda: (folder / ".uploading").exists(),
        "save": lambda: saving(folder),
        "any": lambda: time.sleep(draw.uniform(0, 1)) or True,
    }

    def attempts():
        with suppress(FileNotFoundError):
            return json.loads((folder / "run.json").read_text())["attempts"]
        return []

    seen = set()  # Kept here, because the folder is deleted and then restored with its earlier attempts.
    try:
        for kill in range(kills):
            durable = max(complete_steps(server, name), default=0)
            command = ["resume", uri] if kill else ["tiny", "--output", uri]
            variables = os.environ | server.variables | {"DAWDLE": "0.25"}
            runner = subprocess.Popen(server.beside(real.RECIPE, *command), env=variables)
            last = wait_for(lambda: [each for each in attempts()[-1:] if each["id"] not in seen])[0]
            seen.add(last["id"])
            resumed = int((last["resumed_from"] or "0").replace("_", "/").rpartition("/")[2])
            assert resumed >= durable
            wait_for(lambda: len(stand_in.steps(folder)) > resumed or runner.poll(), 600)  # noqa: B023
            moment = list(moments.values())[kill % 3]
            while not moment():
                assert runner.poll() is None
                time.sleep(0.001)
            assert runner.poll() is None
            kill_everything(runner, folder)
            if kill % 2:  # The next attempt is on a new machine.
                shutil.rmtree(folder)

        done = server.run(real.RECIPE, "resume", uri)
        assert done.returncode == 0, done.stderr
        stored = server.evaluate(f"fs.read_text('runs/{name}/metrics.jsonl')").strip().splitlines()
        assert [json.loads(line)["step"] for line in stored] == list(range(1, steps + 1))
        assert max(complete_steps(server, name)) == steps
        assert len(server.evaluate(f"*fs.ls('runs/{name}/uploads')").split()) == 2
        assert f"{uri}/checkpoints/" in done.stdout
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.full
def test_a_bucket_is_tried_before_training_and_never_overwritten(server, repository, monkeypatch):
    stand_in.install(repository, monkeypatch)
    for uri, variables, words in [
        ("s3://absent/run", {}, "does not exist"),
        ("s3://runs/run", {"AWS_SECRET_ACCESS_KEY": "wrong-canary"}, "signature"),
        ("s3://runs/run", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Could not connect"),
    ]:
        refused = server.run(real.RECIPE, "tiny", "--output", uri, env=variables)
        assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
        assert "canary" not in refused.stderr
        assert not (repository / "cache/work").exists()

    assert server.run(real.RECIPE, "tiny", "--output", "s3://runs/run").returncode == 0
    shutil.rmtree(repository / "cache/work")
    other = server.run(real.RECIPE, "tiny", "--output", "s3://runs/run", "trainer.total_training_steps=9")
    assert (other.returncode, "this one differs" in other.stderr) == (2, True)
    assert "step:4 - done" in server.run(real.RECIPE, "logs", "s3://runs/run").stdout
    assert server.run(real.RECIPE, "rerun", "s3://runs/run", "--output", "again").returncode == 0
    assert stand_in.steps(repository / "again") == [1, 2, 3, 4]


def test_in_a_bucket_a_chosen_step_and_a_cut_file_set_later_checkpoints_aside(
    server, repository, monkeypatch
):
    stand_in.install(repository, monkeypatch)
    uri = "s3://runs/back"
    # The uploader skips to the newest checkpoint, so each step waits for the one before.
    variables = {"STAND_IN": "step > 2 and time.sleep(3); assert (attempt, step) != (1, 4)"}
    assert server.run(real.RECIPE, "tiny", "--output", uri, env=variables).returncode == 0
    assert complete_steps(server, "back") == [3, 4]

    shutil.rmtree(repository / "cache/work")
    assert server.run(real.RECIPE, "resume", uri, "--step", "3", env=variables).returncode == 1
    assert complete_steps(server, "back") == [3]
    assert server.evaluate("fs.exists('runs/back/checkpoints/global_step_4')") == "False\n"
    assert server.evaluate("len(fs.glob('runs/back/set-aside/*/global_step_4/actor/weights'))") == "1\n"

    shutil.rmtree(repository / "cache/work")
    server.evaluate("fs.pipe_file('runs/back/checkpoints/global_step_3/actor/weights', b'')")
    done = server.run(real.RECIPE, "resume", uri)
    assert (done.returncode, "step 3 is damaged" in done.stderr) == (0, True), done.stderr
    assert stand_in.steps(buckets.local_folder(uri)) == [1, 2, 3, 4]


def test_a_runner_gives_way_when_another_machine_takes_its_run_over(server, repository, monkeypatch):
    stand_in.install(repository, monkeypatch)
    uri = "s3://runs/contested"
    slow = {"STAND_IN": "while step == 3 and not Path('go').exists(): time.sleep(0.05)"}
    first = subprocess.Popen(
        server.beside(real.RECIPE, "tiny", "--output", uri), env=os.environ | server.variables | slow
    )
    wait_for(lambda: 2 in complete_steps(server, "contested"))
    (repository / "elsewhere").mkdir()
    (repository / "elsewhere/envs").symlink_to(repository / "cache/envs")
    second = server.run(real.RECIPE, "resume", uri, env={"RECIPE_CACHE": str(repository / "elsewhere")})
    assert second.returncode == 0, second.stderr
    (buckets.local_folder(uri) / "go").touch()
    assert first.wait(120) == 1
    stored = json.loads(server.evaluate("fs.read_text('runs/contested/run.json')"))
    assert (stored["state"], len(stored["attempts"])) == ("succeeded", 2)


@pytest.mark.full
def test_ctrl_c_stops_all_of_ray_and_nothing_else(repository):
    write_recipe(repository, "verl", 1000)
    run = repository / "run"
    command = real.offline(real.RECIPE, "tiny", "--output", run)
    with (
        subprocess.Popen(["sleep", "900"]) as bystander,
        subprocess.Popen(command, process_group=0) as runner,
    ):
        try:
            wait_for(lambda: stand_in.steps(run) or runner.poll(), 600)
            family = psutil.Process(runner.pid).children(recursive=True)
            assert {"raylet", "gcs_server"} <= {process.name() for process in family}
            os.killpg(runner.pid, signal.SIGINT)
            assert runner.wait(60) == 1
            assert not [process for process in family if process.is_running()]
            assert bystander.poll() is None
        finally:
            bystander.kill()
            runner.terminate()
    assert json.loads((run / "run.json").read_text())["state"] == "cancelled"
