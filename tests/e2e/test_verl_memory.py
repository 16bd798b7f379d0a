"""The GPU trace and the gate, with the real verl, in a user's own repository."""

import json
import shutil

import pytest

from rl_recipes.estimates import exact, memory
from rl_recipes.jobs.selection import Selection, resolve
from support import ROOT, real, tiny

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
TARGET = ["tiny", "--target", "l4x2"]
HPARAMS = {
    "algorithm.adv_estimator": "grpo",
    "data": {"train_batch_size": 8, "max_prompt_length": 128, "max_response_length": 128},
    MODEL: {"lora_rank": 8, "use_fused_kernels": False},
    ACTOR: {"ppo_mini_batch_size": 8, "ppo_micro_batch_size_per_gpu": 4, "ppo_max_token_len_per_gpu": 1024},
    ROLLOUT: {"n": 4, "log_prob_micro_batch_size_per_gpu": 4, "tensor_model_parallel_size": 2},
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 4,
}
CONFIG = {
    "model_type": "qwen2",
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
LEAK = """
from rl_trainer import patching

def keep_logits(fsdp):
    @patching.around(fsdp.FSDPEngineWithLMHead, "prepare_model_outputs")
    def keep(original, self, output, **rest):
        self.last_logits = output.logits.detach().float()
        return original(self, output, **rest)


patching.install([patching.Patch(keep_logits, patches.FSDP, "metrics")])
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """With an accepted baseline."""
    real.python_of("verl-cpu")
    folder = tmp_path_factory.mktemp("repository")
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(CONFIG))
    tiny.write_recipe(
        folder, "verl", HPARAMS, targets={"l4x2": {"hardware": "l4x2", "image": "verl-cuda@v1"}}
    )
    real.recipe("bench", "--memory", "--accept", cwd=folder)
    return folder


def document(repository, *arguments, **options):
    return json.loads(real.recipe(*arguments, "--json", cwd=repository, **options).stdout)


def test_the_trace_lists_its_substitutes_and_agrees_with_the_estimate_on_vllm(repository):
    traced, estimated = (document(repository, "memory", *TARGET, *flag) for flag in (["--exact"], []))
    assert (traced["method"], traced["fits"]) == ("traced", True)
    assert any("block of log-probs" in note for note in traced["notes"])
    assert traced["kv_bytes_per_token"] == estimated["kv_bytes_per_token"] == 3 * 2 * 64 * 2
    assert traced["weights_gib"] == pytest.approx(estimated["weights_gib"], rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize(
    "regression",
    [
        [f"{ACTOR}.ppo_micro_batch_size_per_gpu=8"],
        [f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=2048"],
        [f"{MODEL}.enable_gradient_checkpointing=false"],
        ["data.max_response_length=192"],
        [f"{MODEL}.lora_rank=0"],
    ],
    ids=["micro-batch", "token budget", "checkpointing", "responses", "LoRA"],
)
def test_the_gate_catches_a_setting(repository, regression):
    problems = document(repository, "bench", "--memory", *TARGET, *regression, status=1)["problems"]
    assert any("The actor update phase grew" in problem["message"] for problem in problems)


def test_the_gate_catches_code_that_keeps_float32_logits(repository, tmp_path):
    code = shutil.copytree(ROOT / "src/rl_trainer", tmp_path / "rl_trainer")
    with (code / "verl/plugin.py").open("a") as plugin:
        plugin.write(LEAK)
    problems = document(repository, "bench", "--memory", env={"PYTHONPATH": str(tmp_path)}, status=1)[
        "problems"
    ]
    assert any("The actor update phase grew" in problem["message"] for problem in problems)


def test_the_gate_passes_another_learning_rate_and_a_trace_repeats_to_the_byte(repository):
    outcome = document(repository, "bench", "--memory", "--recompute", *TARGET, f"{ACTOR}.optim.lr=1e-4")
    assert [target["changed"] for target in outcome["targets"]] == [False]


FLOAT32 = [f"{engine}.mixed_precision.param_dtype=fp32" for engine in (f"{ACTOR}.fsdp_config", "critic.fsdp")]
BFLOAT16 = [
    f"{MODEL}.use_fused_kernels=true",
    f"{ACTOR}.entropy_coeff=0.001",
    f"{MODEL}.enable_gradient_checkpointing=false",
]


@pytest.mark.full
@pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16], ids=["float32", "bfloat16"])
def test_the_trace_is_within_five_percent_of_the_real_step(repository, tmp_path, monkeypatch, precision):
    """With the settings under which a CPU takes a GPU's path: FSDP2, a fused optimizer, and no compiler."""
    overrides = [
        *precision,
        *(f"{role}.strategy=fsdp2" for role in (ACTOR, "critic")),
        *(f"{role}.optim.override_optimizer_config.fused=true" for role in (ACTOR, "critic")),
        f"{ACTOR}.fsdp_config.use_torch_compile=false",
        f"{ACTOR}.use_dynamic_bsz=true",
        f"{MODEL}.lora_rank=0",
        f"{ROLLOUT}.n=1",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        "algorithm.adv_estimator=gae",
        # The trace takes the worst case, in which a micro-batch is all responses.
        "data.max_prompt_length=1",
        "data.max_response_length=255",
        "critic.ppo_max_token_len_per_gpu=1024",
    ]
    monkeypatch.chdir(repository)
    job = resolve(Selection("tiny", "l4x2", hardware="l4x1", overrides=overrides))
    (tmp_path / "request.json").write_text(json.dumps(memory.load("verl").probe(job).request))
    on_cpu = {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "rl_trainer.verl.plugin"}
    output = real.inside("verl-cpu", "tests/trainer/verl/real_step.py", tmp_path / "request.json", env=on_cpu)
    measured = json.loads(output.splitlines()[-1])
    traced = {phase.name: phase.tensors for phase in exact.usage(job, exact.run_probe(job)).phases}
    print({name: f"{traced[name] / size - 1:+.2%}" for name, size in measured.items()})
    assert list(measured) == ["log-probs", "critic update", "actor update"]
    assert {name: traced[name] for name in measured} == pytest.approx(measured, rel=0.05)


@pytest.mark.full
def test_what_fit_returns_passes_the_trace(tmp_path):
    chosen = ["verl-gsm8k-ppo", "--hardware", "a100-80gbx1", "--model", "Qwen/Qwen2.5-1.5B-Instruct"]
    overrides = document(tmp_path, "fit", *chosen)["overrides"]
    assert document(tmp_path, "check", *chosen, *overrides)["problems"] == []
    traced = document(tmp_path, "memory", *chosen, *overrides, "--exact")
    assert traced["peak_gib"] <= 0.9 * traced["limit_gib"]
    assert document(tmp_path, "fit", *chosen, "--exact")["peak_gib"] == traced["peak_gib"]
