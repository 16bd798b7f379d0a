"""The chunked head and the unchunked log-probs, in verl's engine, against a plain log-softmax."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from transformers import AutoConfig, AutoModelForCausalLM
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.workers.utils.padding import left_right_2_no_padding

from rl_trainer.verl import head, log_probs, scored_tokens
from support import tiny
from support.verl_engines import build
from support.verl_heads import EPISODES, assert_plain, batch_of

pytestmark = pytest.mark.usefixtures("process_group")

HEADS = {
    "phi": {},  # With a bias.
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "head_dim": 8},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.4},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(log_probs, "FORWARD_BLOCK", 3)
    monkeypatch.setattr(log_probs, "BACKWARD_BLOCK", 5)


def write(folder, family):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tiny.VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **shape, **heads, **tokens, **HEADS[family])
    )
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    model.save_pretrained(tiny.write_model(folder))
    return str(folder)


@pytest.mark.parametrize("chunked", [True, False], ids=["chunked", "unchunked"])
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
def test_scores_and_gradients(folders, family, packed, chunked):
    engine = build(folders[family], use_fused_kernels=chunked, use_remove_padding=packed)
    assert_plain(engine, temperature=0.7)
    assert_plain(engine, entropy=None)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_rank": 4},
        {"role": "reference"},
        {"enable_gradient_checkpointing": False},
        {"engine": {"pad_to_length": True, "pad_to_length_bucket": 16}},
    ],
    ids=["LoRA", "reference", "no checkpointing", "padded to a length"],
)
def test_other_settings_with_untied_embeddings(folders, options):
    assert_plain(build(folders["llama"], use_fused_kernels=True, **options))


def test_an_entropy_that_is_only_reported(folders):
    assert_plain(build(folders["llama"], use_fused_kernels=True), entropy=0)


def test_in_bfloat16(folders):
    assert_plain(build(folders["llama"], dtype="bf16", use_fused_kernels=True), tolerance=0.15)


@pytest.mark.parametrize("family", HEADS)
def test_a_head_that_is_more_than_a_product(tmp_path, family):
    assert_plain(build(write(tmp_path, family), use_fused_kernels=True), temperature=0.7)


def test_a_change_to_the_logits_that_we_do_not_know_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_softmax_of", lambda *_: log_probs.Softmax())
    with pytest.raises(ValueError, match=r"granite model changes its logits.*use_fused_kernels=false"):
        assert_plain(build(write(tmp_path, "granite"), use_fused_kernels=True))


def test_an_adapter_on_the_output_layer_is_refused_unless_unchunked(folders):
    adapter = {"lora_rank": 4, "target_modules": ["q_proj", "lm_head"]}
    assert_plain(build(folders["qwen2"], **adapter))
    with pytest.raises(ValueError, match=r"has an adapter.*use_fused_kernels=false"):
        assert_plain(build(folders["qwen2"], use_fused_kernels=True, **adapter))


def test_only_the_tokens_that_count_get_logits(folders, monkeypatch):
    rows, logits = [], log_probs._logits
    monkeypatch.setattr(log_probs, "_logits", lambda *given: rows.append(len(given[0])) or logits(*given))
    engine = build(folders["llama"], use_fused_kernels=True)
    with engine.eval_mode():
        output = engine.infer_batch(batch_of(engine, EPISODES))["model_output"]
    assert sum(rows) == output["log_probs"].values().count_nonzero() == sum(sum(m) for _, m in EPISODES)


def test_the_older_trainers_padded_batch_names_the_same_tokens():
    attention = torch.tensor([[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    padded = TensorDict(
        input_ids=attention * 7,
        attention_mask=attention,
        position_ids=attention.cumsum(1),
        response_mask=torch.tensor([[1, 0, 1], [1, 0, 0]]),
        batch_size=2,
    )
    flags = scored_tokens.flags_of(left_right_2_no_padding(padded))
    assert flags.tolist() == [0, 1, 0, 1, 0, 0, 0, 1, 0]


def test_verls_triton_head_gets_the_gathered_weight(folders, tmp_path, monkeypatch):
    """Its kernels need a GPU, so verl's eager head stands in for them."""
    calls = []

    def stand_in(hidden, weight, labels, temperature, reduction):
        calls.append((hidden.is_contiguous() and weight.is_contiguous(), type(temperature), reduction))
        return FusedLinearForPPO()(hidden, weight, labels, temperature)

    module = SimpleNamespace(linear_cross_entropy=stand_in)
    monkeypatch.setitem(sys.modules, "verl.utils.kernel.linear_cross_entropy", module)
    triton = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "triton"}}
    assert_plain(build(folders["llama"], **triton), temperature=0.7)
    assert set(calls) == {(True, float, "none")}
    with pytest.raises(ValueError, match=r"leaves out this model's cap.*impl_backend=torch"):
        assert_plain(build(write(tmp_path, "gemma2"), **triton))


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [(2, "few"), *(pytest.param(*each, marks=pytest.mark.full) for each in [(2, "all"), (4, "few")])],
)
def test_on_several_ranks(folders, tmp_path, ranks, cases):
    script = Path(__file__).with_name("head_on_ranks.py")
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = [str(ranks), cases, folders["llama"], folders["qwen2"], tmp_path / "meeting"]
    subprocess.run([sys.executable, script, *arguments], env=os.environ | variables, check=True)
