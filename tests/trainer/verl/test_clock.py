"""The benchmarks' clock, on the real kernels that it interrupts."""

import subprocess
import sys

# A process of its own, as pytest gives its threads a stack for signals, and a failure is an abort.
INTERRUPTED = """
import torch
from rl_trainer.bench import clock
from rl_trainer.verl.cpu.kernels import product

torch.set_num_threads(1)
rows, weight, slices = torch.ones(8, 576), torch.ones(1536, 576), []
clock.SLICE_EVERY_S = 0.0002

def work():
    while len(slices) < 3000:
        assert (product(rows, weight) == 576).all()

clock.beside_reference(work, lambda: slices.append(torch.ones(len(slices))), interrupt=True)
"""


def test_a_signal_in_a_onednn_kernel_corrupts_nothing():
    """Without a separate stack for signals, this fails on a processor with AVX2 and no AVX-512."""
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
