"""`head_on_ranks.py RANKS few|all UNTIED TIED MEETING`: the chunked head, sharded over real gloo ranks.

Run by test_head.py in a process of its own, since torch cannot fork once it has started threads.
"""

import itertools
import sys
from datetime import timedelta

import torch
from sequence_parallel import exchange
from torch.testing import assert_close
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl

from rl_trainer.patching import around
from rl_trainer.verl import log_probs
from support.verl_engines import build
from support.verl_heads import EPISODES, assert_plain, backward

# The ranks' shares take three blocks, none, and one. Split in two, the last has nothing in its first half.
SHARES = [EPISODES, [(5, [0, 0])], [(2, [1, 1])], [(13, [1, 0, 1])]]


def allow_fsdp1():
    """It runs on a CPU, but for its broadcast at the start. Here every rank loads the weights instead."""
    engine = transformer_impl.FSDPEngineWithLMHead
    EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")(engine)

    @around(transformer_impl.FSDP, "__init__")
    def on_the_cpu(initialize, *args, **options):
        initialize(*args, **options | {"sync_module_states": False, "device_id": torch.device("cpu")})


def compare(rank, ranks, cases, untied, tied, meeting):
    torch.distributed.all_to_all = exchange
    torch.distributed.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), ranks, rank)
    log_probs.FORWARD_BLOCK, log_probs.BACKWARD_BLOCK = 3, 5
    few = [(untied, {}), (untied, {"engine": {"ulysses_sequence_parallel_size": 2}})]
    more = [
        {},
        {"lora_rank": 4},
        {"role": "reference"},
        {"use_remove_padding": False, "enable_gradient_checkpointing": False},
        {"engine": {"reshard_after_forward": False}},
        {"engine": {"ulysses_sequence_parallel_size": 2}, "lora_rank": 4},
    ]
    for folder, options in few + list(itertools.product([untied, tied], more if cases == "all" else [])):
        check(build(folder, use_fused_kernels=True, **options))

    allow_fsdp1()
    transformer_impl.get_init_weight_context_manager = lambda **_: lambda: torch.device("cpu")
    more = [{"lora_rank": 4}, {"engine": {"wrap_policy": {"min_num_params": 1000}}}]
    for folder, options in [(untied, {}), *([(tied, {}), *((untied, o) for o in more)] * (cases == "all"))]:
        engine = {"strategy": "fsdp", "use_orig_params": True, **options.pop("engine", {})}
        check(build(folder, use_fused_kernels=True, engine=engine, **options))
    for options in [{}, {"lora_rank": 4}] * (cases == "all"):
        engines = (
            build(untied, use_fused_kernels=flag, engine={"strategy": "fsdp"}, **options)
            for flag in (True, False)
        )
        assert_close(*(flat_gradients(engine, SHARES[rank]) for engine in engines), atol=2e-4, rtol=2e-4)


def flat_gradients(engine, episodes):
    """By default FSDP1 has one parameter for each unit, so the yardstick is the unchunked engine."""
    with engine.train_mode():
        backward(engine, episodes, 0.7, 0.3)
        return [each.grad.clone() for each in engine.module.parameters() if each.requires_grad]


def check(engine):
    replicas = engine.get_data_parallel_size()
    shares = SHARES[-replicas:] if engine.use_ulysses_sp else SHARES[:replicas]
    assert_plain(engine, shares, temperature=0.7)


if __name__ == "__main__":
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(compare, (count, *sys.argv[2:]), count, start_method="fork")
