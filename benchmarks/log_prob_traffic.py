"""What our log-probs and verl's cost for each logit, forward and backward. Runs in a verl environment.

    python benchmarks/log_prob_traffic.py           bytes that the eager operations read and write
    python benchmarks/log_prob_traffic.py --time    also CPU seconds in float32, at SmolLM2-135M's shape

Every token is scored, so skipping the prompts comes on top. Bytes are counted from each operation's arguments
and results, with no data; a kernel that reads its input twice counts once.
"""

import argparse
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from verl.utils.experimental.torch_functional import FusedLinearForPPO

from rl_trainer.verl import log_probs
from rl_trainer.verl.cpu import kernels

aten = torch.ops.aten
PASSES = {
    "log-probs and entropy, no gradient": {"trains": (), "entropy": True},
    "log-probs, no gradient": {"trains": (), "entropy": False},
    "update": {"trains": ("hidden", "weight"), "entropy": False},
    "update with an entropy bonus": {"trains": ("hidden", "weight"), "entropy": True},
    "update with LoRA": {"trains": ("hidden",), "entropy": False},
}


class Traffic(TorchDispatchMode):
    """Adds up the bytes of the tensors that operations read and write."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket
        if op.is_view or name in (aten._unsafe_view, aten.empty_like):
            touched = []
        elif name in (aten.gather, aten.scatter_):
            touched = [args[2]] * 2  # Only as many elements as the index has.
        elif name is aten.logsumexp:
            touched = [args[0]] * 6  # torch takes a maximum, a difference, an exponential and a sum.
        else:
            touched = [args[1:] if name in (aten.zeros_like, aten.copy_) else args, result]
        self.bytes += sum(each.nbytes for each in tree_leaves(touched) if isinstance(each, torch.Tensor))
        return result


def verls(hidden, weight, labels, _entropy):
    return FusedLinearForPPO()(hidden, weight, labels)


def ours(hidden, weight, labels, entropy):
    product = kernels.product if hidden.device.type == "cpu" else None
    softmax = log_probs.Softmax()
    return log_probs.of_hidden(hidden, weight, None, labels, softmax, with_entropy=entropy, product=product)


def prepare(head, tokens, width, vocabulary, *, trains, entropy, **where):
    hidden = torch.randn(tokens, width, **where).requires_grad_("hidden" in trains)
    weight = (torch.randn(vocabulary, width, **where) * 0.05).requires_grad_("weight" in trains)
    labels = torch.zeros(tokens, dtype=torch.int64, device=hidden.device)

    def run():
        scores = head(hidden, weight, labels, entropy)
        if trains:
            sum(each.sum() for each in scores[: 1 + entropy]).backward()

    return run


def bytes_per_logit(head, **kind):
    """At Qwen2.5-0.5B's shape, in bfloat16."""
    tokens, vocabulary = 4096, 151936
    run = prepare(head, tokens, 896, vocabulary, device="meta", dtype=torch.bfloat16, **kind)
    with Traffic() as traffic:
        run()
    return traffic.bytes / tokens / vocabulary


def seconds(head, **kind):
    run, times = prepare(head, 512, 576, 49152, **kind), []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true")
    measures = {bytes_per_logit: "{:.0f} bytes"} | ({seconds: "{:.2f} s"} if parser.parse_args().time else {})
    torch.set_num_threads(1)
    for name, kind in PASSES.items():
        for measure, form in measures.items():
            theirs, own = (form.format(measure(head, **kind)) for head in (verls, ours))
            print(f"{name}: verl {theirs}, ours {own}")


if __name__ == "__main__":
    main()
