"""`recipe lock` in a user's repository: each stale file is found, and the command that it names mends it."""

import re
import shutil
import subprocess
import sys

import pytest

from rl_recipes import images
from rl_recipes.base import catalog
from rl_recipes.images import bundle, environments, generated
from support import ROOT, git, own_images, tiny

HPARAMS = {"batch_size": 8, "rl_training_config": {"max_steps": 2}}
PYTHON = f"3.{sys.version_info.minor}"


@pytest.fixture
def index(tmp_path_factory, monkeypatch):
    index = own_images.Index(tmp_path_factory.mktemp("index") / "wheels", monkeypatch)
    index.publish("trainer", "1.0", "helper", "engine; extra == 'more'")
    for name in ["helper", "engine", "other"]:
        index.publish(name, "1.0")
    return index


@pytest.fixture
def locked(repository, index, cli):
    """The folder of the image `mine`, which the recipe `tiny` uses. Both are locked."""
    folder = own_images.write(repository, "mine", "trainer[more]==1.0\n", python=PYTHON)
    tiny.write_recipe(repository, "tunix", HPARAMS, image="mine@v1")
    done = cli("lock")
    assert done.status == 0, done.text
    return folder


def replace(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)


def problems(cli):
    done = cli("lock", "--check", "--json")
    assert done.status == (0 if done.json["ok"] else 1)
    return done.json["problems"]


def test_a_lock_pins_everything_by_hash_and_names_no_path(locked, index, cli):
    lock = (locked / "requirements.txt").read_text()
    assert images.load("mine").packages == {"engine": "1.0", "helper": "1.0", "trainer": "1.0"}
    assert lock.count("--hash=sha256:") == 3
    assert "/" not in lock
    shutil.rmtree(index.folder)
    assert problems(cli) == []
    assert "Wrote" not in cli("lock").text


STALE = {
    "a new requirement": ("requirements.in", r"\Z", "other\n", "requirements.txt"),
    "an edited version": ("requirements.txt", "helper==1.0", "helper==0.9", "requirements.txt"),
    "an edited hash": ("requirements.txt", "sha256:.{8}", "sha256:00000000", "requirements.txt"),
    "a requirement without a hash": ("requirements.txt", r" \\\n +--hash=\S+", "", "requirements.txt:1"),
    "a merge conflict": ("requirements.txt", "^", "<<<<<<< HEAD\n", "requirements.txt:1"),
    "an edited Dockerfile": ("Dockerfile", "USER 1000", "USER 0", "Dockerfile"),
    "another base": ("image.yaml", "sha256:.{8}", "sha256:00000000", "Dockerfile"),
    "edited hyperparameters": ("../../../recipes/tiny/v1/hparams.yaml", "2", "3", "recipes/tiny/v1"),
}


@pytest.mark.parametrize(("name", "pattern", "replacement", "origin"), STALE.values(), ids=STALE)
def test_a_stale_file_fails_the_check_and_lock_mends_it(locked, cli, name, pattern, replacement, origin):
    lock = (locked / "requirements.txt").read_text()
    replace(locked / name, pattern, replacement)
    first = problems(cli)[0]
    assert first["origin"].endswith(origin)
    assert first["fix"] == "Run `recipe lock`."
    assert cli("lock").status == 0
    assert problems(cli) == []
    assert ((locked / "requirements.txt").read_text() == lock) == (name != "requirements.in")


@pytest.mark.parametrize("name", ["requirements.txt", "Dockerfile", "image.lock"])
def test_a_deleted_file_comes_back_as_it_was(locked, cli, name):
    before = (locked / name).read_text()
    (locked / name).unlink()
    assert "`recipe lock`" in problems(cli)[0]["fix"]
    assert cli("lock").status == 0
    assert (locked / name).read_text() == before


def test_comments_and_line_endings_make_nothing_stale(locked, cli):
    replace(locked / "requirements.in", "^", "# Why.\n")
    for path in locked.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert problems(cli) == []


def test_the_repositorys_own_template_is_used(locked, repository, cli):
    (repository / "images/templates").mkdir()
    (repository / "images/templates/Dockerfile.j2").write_text("FROM {{ container.base }}\n")
    assert problems(cli)[0]["origin"].endswith("Dockerfile")
    assert cli("image", "render", "mine").out == f"FROM {own_images.BASE}\n"
    assert problems(cli) == []
    (repository / "images/templates/Dockerfile.j2").write_text("\n{% if %}")
    assert problems(cli)[0]["origin"] == "images/templates/Dockerfile.j2:2"


def test_a_base_without_a_digest_is_refused(locked, cli):
    replace(locked / "image.yaml", r"@sha256:\w+", "")
    assert [(each["key"], "imagetools inspect" in each["fix"]) for each in problems(cli)] == [("base", True)]
    assert cli("lock").status == 2


def test_locking_again_keeps_the_pins(locked, index, cli):
    index.publish("helper", "2.0")
    replace(locked / "requirements.in", r"\Z", "other\n")
    assert cli("lock", "mine").status == 0
    assert images.load("mine").packages == dict.fromkeys(["engine", "helper", "other", "trainer"], "1.0")


def test_what_cannot_be_resolved_leaves_the_lock_alone(locked, cli):
    before = (locked / "requirements.txt").read_text()
    replace(locked / "requirements.in", "$", "nowhere\n")
    done = cli("lock")
    assert done.status == 2
    assert "nowhere" in done.err
    assert (locked / "requirements.txt").read_text() == before


@pytest.fixture
def with_schema(repository, locked, tmp_path_factory, monkeypatch, cli):
    """`mine` with a schema of its own, from a generator that needs only the locked `trainer`."""
    package = tmp_path_factory.mktemp("code") / "rl_trainer"
    (package / "tunix").mkdir(parents=True)
    sources = {
        "__init__.py": "",
        "tunix/__init__.py": "",
        "tunix/train.py": "",
        "tunix/limits.py": "MOST = 1\n",
        "tunix/schema.py": "import json, trainer\nfrom rl_trainer.tunix import limits\n"
        "print(json.dumps({'title': trainer.VERSION, 'maximum': limits.MOST}))\n",
    }
    for name, text in sources.items():
        (package / name).write_text(text)
    monkeypatch.setattr(bundle, "_PACKAGE", package)
    monkeypatch.setenv("RECIPE_CACHE", str(package.parent / "cache"))
    shutil.rmtree(repository / "recipes")
    own_images.write(repository, "mine", python=PYTHON, schema_from=None)
    assert cli("lock").status == 0
    return package / "tunix"


def test_a_schema_is_stale_when_its_generator_its_lock_or_its_text_changes(with_schema, locked, index, cli):
    def relocked():
        assert "images/mine/v1/schema.json" in [each["origin"] for each in problems(cli)]
        assert cli("lock").status == 0
        assert problems(cli) == []
        return images.load("mine").schema

    (with_schema / "train.py").write_text("# The generator does not import this.\n")
    assert problems(cli) == []
    replace(locked / "schema.json", '"maximum": 1', '"maximum": 9')
    assert relocked() == {"title": "1.0", "maximum": 1}
    replace(with_schema / "limits.py", "1", "2")
    assert relocked() == {"title": "1.0", "maximum": 2}
    index.publish("trainer", "2.0")
    replace(locked / "requirements.in", "1.0", "2.0")
    assert "Generating the schema" in cli("lock").err
    assert images.load("mine").schema == {"title": "2.0", "maximum": 2}


def test_a_generator_that_fails_is_quoted(with_schema, cli):
    (with_schema / "limits.py").write_text("import a_missing_module\n")
    done = cli("lock")
    assert done.status == 2
    assert "No module named 'a_missing_module'" in done.err


def test_an_extension_keeps_its_parents_pins_and_schema(locked, repository, index, cli):
    index.publish("helper", "2.0")
    own_images.write(repository, "a-child", "other\n", extends="mine@v1")
    assert cli("lock").status == 0
    child, parent = images.load("a-child"), images.load("mine")
    assert child.packages == {**parent.packages, "other": "1.0"}
    assert child.schema_path == parent.schema_path
    replace(locked / "requirements.in", r"\[more\]", "")
    assert {each["key"] for each in problems(cli)} == {"a-child@v1", "mine@v1"}


def test_a_fork_is_pinned_to_its_commit_and_installs(locked, repository, index, monkeypatch, cli):
    fork = index.folder.with_name("fork")
    fork.mkdir()
    wheel = index.publish("trainer", "1.1", "engine; extra == 'more'")
    shutil.move(wheel, fork)
    (fork / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n'
    )
    backend = f"def build_wheel(to, *_, **__):\n    copy({wheel.name!r}, to)\n    return {wheel.name!r}\n"
    (fork / "b.py").write_text(f"from shutil import copy\n{backend}")
    commit = git.commit(fork)
    wanted = f"trainer @ git+{fork.as_uri()}@{commit[:10]}\n"
    folder = own_images.write(repository, "fork", wanted, extends="mine@v1", schema_from="tunix-cpu@v1")
    done = cli("lock")
    assert done.status == 0, done.text
    assert images.load("fork").packages == {"engine": "1.0", "trainer": f"git+{fork.as_uri()}@{commit}"}
    assert "--no-binary trainer" in (folder / "Dockerfile").read_text()

    monkeypatch.setenv("RECIPE_CACHE", str(repository / "cache"))
    python = environments.ensure(folder / "requirements.txt", PYTHON, "fork")
    assert subprocess.check_output([python, "-c", "import trainer; print(trainer.VERSION)"]) == b"1.1\n"
    replace(folder / "requirements.txt", commit, "main")
    assert problems(cli)[0]["message"] == "It is not pinned to a commit."


@pytest.fixture
def released(locked, repository, cli):
    assert cli("lock", "--release", "tiny").status == 0
    git.commit(repository)
    return repository / "recipes/tiny/v1"


def follow(fix, repository):
    """Run the command that a fix gives, up to its closing `recipe lock`."""
    command = re.findall("`([^`]+)`", fix)[-1]
    subprocess.run(command.removesuffix(" && recipe lock"), shell=True, cwd=repository, check=True)


def test_an_edit_to_a_released_recipe_fails_and_the_fix_makes_a_new_version(released, repository, cli):
    replace(released / "hparams.yaml", "2", "3")
    assert cli("lock").status == 2
    (problem,) = problems(cli)
    follow(problem["fix"], repository)
    assert cli("lock").status == 0
    assert problems(cli) == []
    assert (released / "recipe.lock").read_text() != (released.with_name("v2") / "recipe.lock").read_text()


def test_a_released_recipe_freezes_its_image(released, locked, repository, cli):
    before = (locked / "requirements.txt").read_text()
    replace(locked / "requirements.in", r"\Z", "other\n")
    assert "the released tiny@v1" in cli("lock").err
    assert (locked / "requirements.txt").read_text() == before
    follow(problems(cli)[0]["fix"], repository)
    assert cli("lock").status == 0
    assert problems(cli) == []
    assert images.load("mine").packages.keys() - images.load("mine@v1").packages.keys() == {"other"}


def test_a_released_version_may_not_be_deleted(released, repository, cli):
    shutil.rmtree(released)
    (problem,) = problems(cli)
    follow(problem["fix"].replace("REV", "HEAD"), repository)
    assert problems(cli) == []


def test_shipped_files_are_never_written_from_another_repository(repository, cli):
    assert [cli("lock", *names).status for names in [[], ["verl-cpu"], ["verl-gsm8k-ppo"]]] == [2, 2, 2]


@pytest.mark.parametrize("entry", catalog.entries("image"), ids=str)
def test_a_shipped_image_is_fresh_and_installs_from_the_index_alone(entry, monkeypatch):
    monkeypatch.chdir(ROOT)
    shipped = images.load(str(entry))
    assert list(generated.verify(shipped)) == []
    assert "/" not in shipped.lock
