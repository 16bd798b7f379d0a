"""Four ranks that split each row must compute what one does. Two KV heads, so those are copied too.

Run by test_attention.py in a process of its own, since torch cannot fork once it has started threads.
"""

import sys
from datetime import timedelta

import torch
from torch.testing import assert_close

from support.verl_engines import build, gradients, infer, sequences

RANKS = 4


def exchange(outputs, inputs, group, async_op):
    """gloo has all-to-all only for a single tensor."""
    received = torch.empty_like(sent := torch.stack(inputs))
    torch.distributed.all_to_all_single(received, sent, group=group)
    for output, part in zip(outputs, received, strict=True):
        output.copy_(part)


def compare(rank, folder, meeting):
    torch.distributed.all_to_all = exchange
    torch.distributed.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=60), RANKS, rank)
    whole, split = build(folder), build(folder, engine={"ulysses_sequence_parallel_size": RANKS})
    rows = sequences(9, 2, 13, 5)
    for measure in (infer, gradients):
        assert_close(measure(split, rows), measure(whole, rows), atol=2e-4, rtol=2e-4)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(compare, tuple(sys.argv[1:]), RANKS, start_method="fork")
