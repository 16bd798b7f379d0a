"""How the doctor's measurements are judged, and how its processes' ends are read."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_recipes.inputs.models import KNOWN_SHAPES
from rl_recipes.tools.doctor import request
from rl_trainer.doctor import Check, sample, speeds, stages, worst_of_nodes
from rl_trainer.verl.doctor import network
from rl_trainer.verl.doctor.network import Rank

# In the formats of NCCL 2.28.
NVLINK = "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n"
RDMA = "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA\n"
TCP = "a:1:2 [0] NCCL INFO Channel 00/0 : 8[0] -> 0[0] [receive] via NET/Socket/0\n"


@pytest.mark.parametrize(
    ("log", "infiniband", "state", "words"),
    [
        (NVLINK + RDMA, ("mlx5_0",), "passed", "over NET/IB and P2P"),
        (NVLINK, ("mlx5_0",), "passed", "over P2P"),
        (NVLINK + TCP, (), "passed", "over NET/Socket and P2P"),
        (NVLINK + TCP, ("mlx5_0",), "failed", "That is TCP, and the machine has InfiniBand (mlx5_0)"),
    ],
)
def test_tcp_fails_only_beside_infiniband(log, infiniband, state, words):
    check = network.judge("gpu", [Rank(None, 0.01, network.transports_in(log), infiniband)] * 16)
    assert check.state == state
    assert words in check.figure
    assert check.figure.startswith("201 GB/s among 16 ranks")  # 1 GiB × 2 × 15/16 in 10 ms.


@pytest.mark.parametrize(
    ("mismatches", "moved", "state"),
    [
        ([1e-4, 2e-4], 0.5, "passed"),
        ([1e-4, 0.4], 0.5, "failed"),
        ([0.4, 1e-4], 0.5, "failed"),
        ([0.0, 0.0], 0.0, "failed"),
        ([1e-4, float("nan")], 0.5, "failed"),
        ([1e-4, 1e-4], float("nan"), "failed"),
    ],
)
def test_a_sync_passes_only_if_the_engine_follows_a_policy_that_moved(mismatches, moved, state):
    assert sample.judge_sync("lora", mismatches, moved).state == state


def test_a_throttled_card_fails_and_a_pcie_one_passes():
    rated, products = {"tflops": 989, "gb_per_s": 3350}, 1e12 / (2 * 8192**3)
    assert [speeds.judge_matrix("gpu", t * products, rated, "bfloat16").state for t in (400, 150)] == [
        "passed",
        "failed",
    ]
    assert [speeds.judge_memory("gpu", gb * 1e9 / 2**31, rated).state for gb in (1800, 700)] == [
        "passed",
        "failed",
    ]


def test_a_failure_on_any_node_wins_and_names_it():
    good, bad = Check("RAM", "passed", "Enough."), Check("RAM", "failed", "Too little.", "Add some.")
    assert worst_of_nodes([[good], [bad], [bad]]) == [
        Check("RAM", "failed", "Node 1: Too little.", "Add some.")
    ]
    assert worst_of_nodes([[bad], [good]])[0].figure == "Node 0: Too little."
    assert worst_of_nodes([[bad]]) == [bad]


def test_a_crash_fails_only_the_checks_that_were_left(repository):
    (repository / "stage.py").write_text(
        "from rl_trainer.doctor import Check, stages\n"
        "def examine(request):\n"
        "    yield Check('first', 'passed', 'Fine.')\n"
        "    raise OSError('no device')\n"
        "stages.serve(examine)"
    )
    first, second = stages.checks_of("stage", {}, ["first", "second"])
    assert (first.state, second.state, second.figure) == ("passed", "failed", "OSError: no device")


def test_a_hang_is_ended():
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert "had not ended" in stages.failure_of(sleeper, limit_s=0.1)


@given(st.sampled_from(list(KNOWN_SHAPES.values())), st.integers(1, 16))
def test_the_small_model_splits_as_the_jobs_does(shape, shards):
    small = request.shrunk(shape, shards)
    assert (small.head_dim, small.heads // small.kv_heads) == (shape.head_dim, shape.heads // shape.kv_heads)
    if shape.heads % shards == 0 and (shape.kv_heads % shards == 0 or shards % shape.kv_heads == 0):
        assert small.heads % shards == 0
        assert small.kv_heads % shards == 0 or shards % small.kv_heads == 0
