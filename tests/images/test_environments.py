"""Environments built by the real uv, from a one-wheel index on disk."""

import subprocess
import sys
import zipfile

import pytest

from rl_recipes.base import hashing
from rl_recipes.base.problems import Refused
from rl_recipes.images import environments

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def lock(tmp_path, monkeypatch):
    wheel = tmp_path / "index/tiny/tiny-1.0-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42\n")
        archive.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    monkeypatch.setenv("RECIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    path = tmp_path / "requirements.txt"
    path.write_text(f"tiny==1.0 --hash=sha256:{hashing.of_file(wheel)}\n")
    return path


def answer(python):
    return subprocess.check_output([python, "-c", "import tiny; print(tiny.ANSWER)"], text=True).strip()


def test_runs_that_start_at_once_build_it_once_with_bytecode(lock):
    program = (
        "import pathlib; from rl_recipes.images.environments import ensure;"
        f"print(ensure(pathlib.Path({str(lock)!r}), {PYTHON!r}, 'tiny'))"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(3)]
    outputs, messages = zip(*(run.communicate() for run in runs), strict=True)
    assert "".join(messages).count("Building the tiny environment") == 1
    assert [answer(output.strip()) for output in outputs] == ["42"] * 3
    assert list(environments.folder(lock, PYTHON).rglob("tiny.*.pyc"))


def test_what_an_interrupted_build_left_is_not_used(lock):
    left = environments.folder(lock, PYTHON)
    (left / "bin").mkdir(parents=True)
    (left / "bin/python").touch()
    assert answer(environments.ensure(lock, PYTHON, "tiny")) == "42"


def test_the_cache_key_ignores_comments_and_follows_hashes(lock):
    before = environments.folder(lock, PYTHON)
    lock.write_text("# via verl\n" + lock.read_text().replace(" --hash", " \\\n    --hash"))
    assert environments.folder(lock, PYTHON) == before
    lock.write_text(f"tiny==1.0 --hash=sha256:{'0' * 64}\n")
    with pytest.raises(Refused, match="could not install"):
        environments.ensure(lock, PYTHON, "tiny")
    assert not environments.is_built(lock, PYTHON)
