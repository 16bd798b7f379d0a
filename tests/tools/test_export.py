"""What `recipe export` refuses. tests/e2e/test_own_job.py exports real checkpoints."""

import shutil

import pytest

from support import stand_in


@pytest.fixture
def run(cli, repository, monkeypatch):
    stand_in.install(repository, monkeypatch)
    assert cli("tiny", "--output", "run").status == 0
    return repository / "run"


def test_it_overwrites_nothing_and_needs_a_checkpoint_that_is_there(cli, run):
    def refusal(*arguments):
        result = cli("export", run, *arguments)
        assert result.status == 2
        return result.err

    assert "is not empty" in refusal("--output", "model")
    shutil.rmtree(run / "checkpoints/global_step_1/actor")
    assert "Use 2, 3 or 4." in refusal("--step", "1")
    shutil.rmtree(run / "checkpoints")
    assert "trainer.save_freq" in refusal()


def test_a_failed_export_gives_its_error_and_leaves_no_folder(cli, run):
    result = cli("export", run)  # The stand-in's environment has no torch.
    assert (result.status, "No module named 'torch'" in result.err) == (2, True)
    assert not list((run / "export").iterdir())
