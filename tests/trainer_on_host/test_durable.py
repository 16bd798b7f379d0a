"""The upload protocol, on a store that can fail at any call. tests/e2e runs it against a real S3 server."""

import contextlib
import itertools
import shutil

import pytest
from fsspec.implementations.local import LocalFileSystem

from rl_trainer import durable
from rl_trainer.durable import Store


class Killed(BaseException):
    pass


class Faulty:
    """A file system that raises `error` on the calls whose numbers are in `at`."""

    def __init__(self, at=(), error=Killed):
        self.real, self.calls, self.at, self.error = (
            LocalFileSystem(auto_mkdir=True),
            itertools.count(),
            at,
            error,
        )

    def __getattr__(self, name):
        def call(*arguments, **options):
            if next(self.calls) in self.at:
                raise self.error
            return getattr(self.real, name)(*arguments, **options)

        return call


def upload(root, step, node, attempt=0, fs=None):
    """Each node has its own scratch folder, with only its own shard."""
    scratch = root / f"node{node}"
    shard = scratch / f"checkpoints/step_{step}/rank{node}"
    shard.parent.mkdir(parents=True, exist_ok=True)
    shard.write_text(f"step {step} of attempt {attempt}")
    store = Store(fs or Faulty(), str(root / "bucket"))
    return store.upload(scratch, f"checkpoints/step_{step}", step, attempt=attempt, node=node, nodes=2)


def restored(root):
    shutil.rmtree(root / "restored", ignore_errors=True)
    step = Store(Faulty(), str(root / "bucket")).download(root / "restored")
    return step, {path.name: path.read_text() for path in (root / "restored").rglob("rank*")}


def whole(step, attempt=0):
    return step, dict.fromkeys(["rank0", "rank1"], f"step {step} of attempt {attempt}")


def test_a_checkpoint_is_complete_only_after_every_node(tmp_path):
    assert not upload(tmp_path, 1, node=1)
    assert restored(tmp_path) == (None, {})
    assert upload(tmp_path, 1, node=0)
    assert restored(tmp_path) == whole(1)


def test_shards_of_two_attempts_never_mix(tmp_path):
    upload(tmp_path, 1, node=0)
    assert not upload(tmp_path, 1, node=1, attempt=1)
    assert upload(tmp_path, 1, node=0, attempt=1)
    assert restored(tmp_path) == whole(1, attempt=1)


def test_a_kill_at_any_call_leaves_a_whole_checkpoint(tmp_path):
    for call in itertools.count():
        root = tmp_path / str(call)
        for step, node in [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0)]:
            upload(root, step, node)
        with contextlib.suppress(Killed):
            upload(root, 3, node=1, fs=Faulty([call]))
            break
        assert restored(root) in (whole(2), whole(3))
    assert call > 8
    assert sorted(path.name for path in (root / "bucket/checkpoints").iterdir()) == ["step_2", "step_3"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    for step, node in itertools.product([1, 2], [0, 1]):
        upload(tmp_path, step, node)
    (tmp_path / "bucket/checkpoints/step_2/rank1").write_text("cut")
    assert restored(tmp_path) == whole(1)


def test_a_failing_call_is_tried_again_but_not_for_ever(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(durable.time, "sleep", waits.append)
    upload(tmp_path, 1, node=0)
    assert upload(tmp_path, 1, node=1, fs=Faulty([1, 2, 3], ConnectionError))
    assert waits == [1, 2, 4]
    with pytest.raises(ConnectionError):
        upload(tmp_path, 2, node=1, fs=Faulty(range(99), ConnectionError))


@pytest.mark.parametrize("marker", [None, "", "{}"])
def test_a_checkpoint_whose_marker_is_lost_is_set_aside_and_only_an_unfinished_upload_is_removed(
    tmp_path, marker
):
    for step, node in itertools.product([1, 2], [0, 1]):
        upload(tmp_path, step, node)
    with contextlib.suppress(Killed):
        upload(tmp_path, 3, node=0, fs=Faulty([2]))
    path, store = tmp_path / "bucket/uploads/2/complete", Store(Faulty(), str(tmp_path / "bucket"))
    path.unlink() if marker is None else path.write_text(marker)
    assert restored(tmp_path) == whole(1)
    assert len(store.set_aside_after(1)) == 1
    assert [path.parent.name for path in sorted(tmp_path.glob("bucket/**/rank0"))] == ["step_1", "step_2"]
    assert store.complete_steps() == [1]
