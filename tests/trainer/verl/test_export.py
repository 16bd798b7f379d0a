"""Real FSDP shards of several ranks are put back together."""

import gc
import json

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rl_trainer.verl import export

RANKS = 4


def build():
    """Five rows do not divide over the ranks, and the last rank gets none of them."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 8))


def save_shard(rank, folder, shape):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
    torch.save(
        fully_shard(build(), mesh=mesh).state_dict(), folder / f"model_world_size_{RANKS}_rank_{rank}.pt"
    )
    torch.distributed.barrier()


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["sharded", "hybrid"])
def test_shards_make_the_whole_tensors(tmp_path, monkeypatch, shape):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gc.freeze()  # A fork that collected an earlier test's process group would wait for threads that it lacks.
    torch.multiprocessing.start_processes(save_shard, (tmp_path, shape), RANKS, start_method="fork")
    (tmp_path / "fsdp_config.json").write_text(json.dumps({"world_size": RANKS}))
    torch.testing.assert_close(export.gather(tmp_path), dict(build().state_dict()), rtol=0, atol=0)
