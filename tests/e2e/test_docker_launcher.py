"""The Docker launcher, on a real engine."""

import json
import os
from dataclasses import replace
from statistics import mean

import pytest

from rl_recipes.images import bundle, registry
from rl_recipes.jobs import selection
from rl_recipes.jobs.selection import Selection
from rl_recipes.launchers import Status
from rl_recipes.launchers.docker import LAUNCHER
from rl_recipes.runner import launch
from rl_recipes.runs import plan
from support import own_images, real, stand_in, tiny
from support.containers import HPARAMS, recipe_image
from support.stand_in import wait_for

pytestmark = pytest.mark.usefixtures("engine")


def ended(handle):
    wait_for(lambda: not LAUNCHER.status(handle).is_live)
    return LAUNCHER.status(handle)


@pytest.fixture(scope="module")
def small(engine, tmp_path_factory):
    """A repository with a tiny recipe, whose image holds one package, and the facts of that image's build."""
    repository = tmp_path_factory.mktemp("small")
    own_images.write(repository, "bare", "psutil==7.2.2\n")
    tiny.write_recipe(repository, "tunix", HPARAMS, image="bare@v1")
    real.recipe("lock", cwd=repository, network=True)
    return repository, recipe_image("build", cwd=repository)[0]


def test_a_container_that_lacks_the_jobs_sandbox_fails_the_quick_checks(small, monkeypatch):
    repository, built = small
    monkeypatch.chdir(repository)
    job = selection.resolve(Selection("tiny"))
    planned = plan.make(job, "docker")
    planned = replace(planned, image=replace(planned.image, reference=built["reference"]))
    assert LAUNCHER.inspect(planned, job) == []
    monkeypatch.setattr("rl_recipes.frameworks.tunix.sandbox", lambda job: "bubblewrap")
    assert [problem.key for problem in LAUNCHER.inspect(planned, job)] == ["sandbox"]


@pytest.fixture
def submit(small, engine, tmp_path, monkeypatch):
    """Starts a Python program as a run's trainer, for a caller who is not root."""
    monkeypatch.chdir(small[0])
    job = selection.resolve(Selection("tiny"))
    planned = LAUNCHER.prepare(plan.make(job, "docker", tmp_path / "run"), job)
    bundle.write(job.code_files, planned.folder / plan.CODE)
    # As in a hub cache, the model's files are links that lead out of its folder.
    for folder in ["blobs", "snapshot"]:
        (tmp_path / folder).mkdir()
    (tmp_path / "blobs/1").write_text("weights")
    (tmp_path / "snapshot/model.safetensors").symlink_to("../blobs/1")
    (planned.folder / plan.MODEL).symlink_to(tmp_path / "snapshot")
    for path in [planned.folder, tmp_path / "blobs/1"]:
        os.chown(path, 4321, 4321)
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    monkeypatch.setattr(os, "getgid", lambda: 4321)
    handles = []

    def start(program, **changes):
        handles.append(
            LAUNCHER.submit(replace(planned, command=["python", "-c", program], **changes), planned.id)
        )
        return handles[-1], planned.folder

    yield start
    for handle in handles:
        LAUNCHER.cancel(handle)
    assert engine.containers.list(all=True, filters={"label": f"rl-recipes.run={planned.id}"}) == []


LOOK_AROUND = """
import getpass, json, os, shutil
print(os.environ["NAMED"])
json.dump({
    "weights": open("inputs/model/model.safetensors").read(),
    "model is writable": os.access("inputs/model/model.safetensors", os.W_OK),
    "shm is large": shutil.disk_usage("/dev/shm").total > 2**30,
    "variables": sorted({"NAMED", "UNNAMED"} & os.environ.keys()),
    "user": getpass.getuser(),
}, open("seen.json", "w"))
"""


def test_a_trainer_sees_its_model_and_named_secrets_and_writes_as_the_caller(submit, engine, monkeypatch):
    monkeypatch.setenv("NAMED", "canary-of-the-run")
    monkeypatch.setenv("UNNAMED", "1")
    handle, run = submit(LOOK_AROUND, secrets=["NAMED"])
    assert ended(handle).exit_code == 0
    assert json.loads((run / "seen.json").read_text()) == {
        "weights": "weights",
        "model is writable": False,
        "shm is large": True,
        "variables": ["NAMED"],
        "user": "recipe",
    }
    assert (run / "seen.json").stat().st_uid == 4321
    assert (run / "train.log").read_text() == "<NAMED>\n"
    assert "canary" not in json.dumps(engine.containers.get(handle.container).attrs)


def test_a_cancelled_trainer_is_asked_to_stop(submit):
    program = (
        "import signal; signal.signal(15, lambda *_: open('asked', 'w')); open('ready', 'w'); signal.pause()"
    )
    handle, run = submit(program)
    wait_for((run / "ready").exists)
    assert LAUNCHER.status(handle).is_live
    LAUNCHER.cancel(handle)
    assert (run / "asked").exists()
    assert LAUNCHER.status(handle).exit_code == -15


def test_a_killed_container_is_not_taken_for_an_oom(submit, engine):
    handle, _ = submit("import signal; signal.pause()")
    engine.containers.get(handle.container).kill()
    assert ended(handle) == Status.of_exit(-9)


def test_a_supervisor_that_cannot_start_leaves_its_reason_in_the_log(submit, tmp_path):
    (tmp_path / "run" / plan.CODE / "rl_trainer/supervise.py").write_text("import a_missing_module")
    handle, run = submit("")
    assert ended(handle).exit_code == 1
    LAUNCHER.cancel(handle)
    assert "a_missing_module" in (run / "train.log").read_text()


@pytest.fixture
def train(small, repository, monkeypatch):
    """Takes a run from its plan to its end in the small image, with a Python program in place of verl."""
    monkeypatch.setattr(registry, "obtain", lambda *_: small[1]["reference"])
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS)

    def run(program):
        job = selection.resolve(Selection("tiny"))
        return launch.run(job, replace(plan.make(job, "docker"), command=["python", "-c", program]), [])

    return run


def test_a_run_leaves_its_steps_and_its_checkpoint_and_no_container(train, engine):
    record = train(stand_in.TRAINER)
    assert (record.state, record.checkpoint) == ("succeeded", "checkpoints/global_step_4")
    assert stand_in.steps(record.plan.folder) == [1, 2, 3, 4]
    assert engine.containers.list(all=True, filters={"label": f"rl-recipes.run={record.plan.id}"}) == []


def test_a_memory_limit_that_is_too_small_gives_host_oom(train, monkeypatch):
    monkeypatch.setenv("RECIPE_DOCKER_MEMORY", "150m")
    record = train("filled = b'1' * 2**30")
    assert (record.state, record.cause.kind, len(record.attempts)) == ("failed", "host-oom", 1)


@pytest.fixture(scope="module")
def tunix(engine, tmp_path_factory):
    """A repository with a tiny recipe, and the digest of the shipped Tunix image, which it has pushed."""
    repository = tmp_path_factory.mktemp("tunix")
    tiny.write_recipe(repository, "tunix", HPARAMS)
    return repository, recipe_image("push", "tunix-cpu@v1", cwd=repository)[0]["reference"]


@pytest.mark.full
def test_a_tiny_recipe_learns_in_the_pushed_image(tunix, engine):
    repository, reference = tunix
    record = json.loads(
        real.recipe("tiny", "--on", "docker", "--output", "run", "--json", cwd=repository).stdout
    )
    assert record["plan"]["image"]["reference"] == reference
    assert reference.startswith(f"{os.environ['RECIPE_REGISTRY']}/tunix-cpu@sha256:")
    rewards = [line["reward"] for line in real.series(repository / "run")]
    assert mean(rewards[:2]) < 0.3 < 0.8 < mean(rewards[-3:])
    assert (repository / "run" / record["checkpoint"]).is_dir()
    assert engine.containers.list(all=True, filters={"label": f"rl-recipes.run={record['id']}"}) == []
