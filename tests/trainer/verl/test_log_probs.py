"""The blockwise log-probs against autograd in float64, and what they keep and move."""

import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from rl_trainer.verl import log_probs
from rl_trainer.verl.log_probs import Softmax

TRAFFIC = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/log_prob_traffic.py"))
VOCABULARY = 50


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(log_probs, "FORWARD_BLOCK", 4)
    monkeypatch.setattr(log_probs, "BACKWARD_BLOCK", 8)


def plain(logits, labels, softmax):
    capped = (logits / softmax.cap).tanh() * softmax.cap if softmax.cap else logits
    log_p = (capped * softmax.scale).log_softmax(-1)
    return log_p.gather(-1, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def assert_near(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def compare_head(rows, softmax, dtype, used, tolerance):
    torch.manual_seed(rows)
    shapes = (rows, 16), (VOCABULARY, 16), (VOCABULARY,)
    given = [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in given]
    labels, weights = torch.randint(VOCABULARY, (rows,)), torch.randn(2, rows)

    def with_gradients(scores, inputs):
        loss = sum((weights[index] * scores[index]).sum() for index in used)
        return [*(scores[index] for index in used), *torch.autograd.grad(loss, inputs)]

    found = log_probs.of_hidden(*given, labels, softmax, with_entropy=1 in used)
    expected = plain(torch.nn.functional.linear(*exact), labels, softmax)
    assert_near(with_gradients(found, given), with_gradients(expected, exact), tolerance)


def compare_logits(rows, softmax, dtype, overwrite):
    torch.manual_seed(rows)
    leaf = (3 * torch.randn(1, rows, VOCABULARY)).to(dtype).requires_grad_()
    exact, logits = leaf.detach().double().requires_grad_(), leaf.clone()
    labels, weights = torch.randint(VOCABULARY, (1, rows)), torch.randn(1, rows)
    found = log_probs.of_logits(logits, labels, softmax, overwrite=overwrite)
    expected, _ = plain(exact, labels, softmax)
    assert_near([found], [expected], 1e-5)
    gradients = torch.autograd.grad(found, leaf, weights)
    assert_near(gradients, torch.autograd.grad(expected, exact, weights), max(1e-5, torch.finfo(dtype).eps))
    assert torch.equal(logits, gradients[0] if overwrite else leaf)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["log-probs", "entropy", "both"])
@pytest.mark.parametrize("softmax", [Softmax(), Softmax(scale=1.4, cap=2.0)], ids=["plain", "capped"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
def test_the_head(dtype, tolerance, softmax, used):
    for rows in (1, 8, 17):
        compare_head(rows, softmax, dtype, used, tolerance)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probs_of_logits(dtype, overwrite):
    compare_logits(17, Softmax(), dtype, overwrite)


def test_a_nearly_certain_label_keeps_its_gradient_in_bfloat16():
    logits = torch.tensor([[8.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    log_probs.of_logits(logits, torch.tensor([0]), Softmax(), overwrite=False).backward()
    other = torch.tensor(-8.0).sigmoid().item()
    assert logits.grad[0].tolist() == pytest.approx([other, -other], rel=0.01)


def test_log_probs_of_logits_keep_two_bytes_a_logit():
    logits, kept = torch.zeros(64, 4096, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        log_probs.of_logits(logits, torch.zeros(64, dtype=torch.int64), Softmax(), overwrite=True)
    assert 2 <= sum(kept) / logits.numel() < 2.01


@pytest.mark.parametrize("kind", TRAFFIC["PASSES"].values(), ids=TRAFFIC["PASSES"])
def test_the_head_moves_under_two_thirds_of_verls_bytes(kind):
    theirs, ours = (TRAFFIC["bytes_per_logit"](TRAFFIC[head], **kind) for head in ("verls", "ours"))
    assert 0 < ours < theirs * 2 / 3


@pytest.mark.full
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("cap", [None, 2.0])
@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def test_compiled_for_any_number_of_tokens(cap):
    """With torch's compiler for the CPU. A GPU's shares all but the last stage."""
    torch._dynamo.reset()

    def graphs_after(*counts):
        for rows in counts:
            softmax = Softmax(scale=1 + rows / 100, cap=cap, compiled=True)
            for used in ((0,), (0, 1)):
                compare_head(rows, softmax, torch.bfloat16, used, 2e-2)
            compare_logits(rows, Softmax(compiled=True), torch.bfloat16, overwrite=True)
        return counters["stats"]["unique_graphs"]

    assert graphs_after() < graphs_after(19) == graphs_after(1, 2, 9, 16, 30)
    assert not counters["graph_break"]
