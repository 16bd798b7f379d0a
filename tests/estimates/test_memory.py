"""`recipe memory` and `recipe fit`, and what `check` and a launch make of the estimate."""

import json
import re
import shlex

import pytest

from support import tiny

L4 = ["verl-gsm8k-ppo", "--target", "l4x1"]
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("actor", "model", "rollout"))
TOO_LARGE = [*L4, "--model", "Qwen/Qwen2.5-3B-Instruct"]
TOO_LONG = [*L4, f"{MODEL}.enable_gradient_checkpointing=false"]


def memory_problems(result):
    return [problem for problem in result.json["problems"] if problem["key"] == "memory"]


def test_the_document_adds_up(cli):
    document = cli("memory", *L4, "--json").json
    assert (document["fits"], document["method"], document["limit_gib"]) == (True, "estimate", 22.0)
    assert list(document["phases"]) == [
        "rollout",
        "log-probs",
        "critic update",
        "actor update",
        "weight sync",
    ]
    assert document["peak_gib"] == max(phase["total_gib"] for phase in document["phases"].values())
    for phase in document["phases"].values():
        parts = [size for name, size in phase.items() if name not in ("total_gib", "refusal")]
        assert sum(parts) == pytest.approx(phase["total_gib"], abs=0.001)
    assert document["kv_bytes_per_token"] == 24 * 2 * 2 * 64 * 2


def test_the_table_says_that_gpu_figures_are_uncalibrated_and_what_does_not_fit(cli):
    result = cli("memory", *TOO_LONG)
    assert result.status == 0
    assert "uncalibrated" in result.out
    assert "Does not fit. The actor update phase needs" in result.out


def test_an_oom_that_depends_on_the_responses_is_a_warning(cli):
    result = cli("check", *TOO_LONG, "--json")
    assert result.status == 0
    assert [problem["severity"] for problem in memory_problems(result)] == ["warning"]


def test_responses_that_cannot_end_early_make_it_certain(cli):
    assert cli("check", *TOO_LONG, f"{ROLLOUT}.ignore_eos=true").status == 2


def test_a_certain_oom_stops_a_launch_unless_it_is_forced(cli):
    refused = cli(*TOO_LARGE, "--dry-run", "--json")
    assert refused.status == 2
    assert "--force" in memory_problems(refused)[0]["fix"]
    forced = cli(*TOO_LARGE, "--dry-run", "--force")
    assert forced.status == 0
    assert "warning: memory" in forced.err


def test_force_overrules_nothing_else(cli):
    assert cli(*L4, "--dry-run", "--force", "data.train_batch_size=abc").status == 2


def test_a_share_too_small_for_vllm_to_start_is_refused(cli):
    result = cli("check", *L4, f"{ROLLOUT}.gpu_memory_utilization=0.05", "--json")
    assert result.status == 2
    assert "max_model_len" in memory_problems(result)[0]["message"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["verl-gsm8k-ppo", "--target", "cpu"], "GPUs and TPUs"),
        ([*L4, f"{ACTOR}.optim.optimizer=SGD"], "optimizer"),
        ([*L4, f"{ROLLOUT}.quantization=fp8"], "quantization"),
        ([*L4, "--model", "nobody/unheard-of"], "shape"),
        ([*L4, f"{ROLLOUT}.gpu_memory_utilization=${{oc.env:SHARE}}"], "machine that trains"),
    ],
)
def test_what_is_not_modelled_says_so_and_blocks_nothing(cli, arguments, reason):
    document = cli("memory", *arguments, "--json").json
    assert document["fits"] is None
    assert reason in document["notes"][0]
    assert cli("check", *arguments).status == 0


@pytest.mark.parametrize(
    ("change", "fits"), [({}, True), ({"model_type": "phi3"}, None), ({"num_experts": 8}, None)]
)
def test_a_config_alone_is_enough(cli, tmp_path, change, fits):
    config = json.loads((tiny.write_model(tmp_path / "whole") / "config.json").read_text())
    config |= {"tie_word_embeddings": True, "max_position_embeddings": 4096, **change}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli("memory", *L4, "--model", tmp_path, "--json").json["fits"] is fits


@pytest.mark.parametrize("command", ["memory", "fit"])
@pytest.mark.parametrize("mistake", ["data.train_batch_size=abc", f"{ROLLOUT}.n=0", f"{ACTOR}.optim.lrr=1"])
def test_invalid_settings_are_refused_by_name(cli, command, mistake):
    result = cli(command, *L4, mistake, "--json")
    assert result.status == 2
    assert result.json["problems"][0]["key"] == mistake.partition("=")[0]


@pytest.mark.parametrize(
    "arguments",
    [
        ["verl-gsm8k-ppo", "--hardware", "a100-80gbx1", "--model", "Qwen/Qwen2.5-1.5B-Instruct"],
        ["verl-gsm8k-ppo", "--hardware", "h100x8", "--model", "Qwen/Qwen2.5-7B-Instruct"],
        ["verl-gsm8k-grpo", "--target", "h100x1", "--model", "meta-llama/Llama-3.1-8B-Instruct"],
        ["verl-gsm8k-grpo", "--target", "h100x8", "data.max_response_length=40000"],
        [*L4, f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=64"],
        [
            "--framework",
            "verl",
            "--hardware",
            "l40sx2",
            "--model",
            "Qwen/Qwen3-0.6B",
            f"{ROLLOUT}.name=vllm",
            "algorithm.adv_estimator=grpo",
            f"{ROLLOUT}.n=2",
        ],
    ],
)
def test_what_fit_returns_fits_and_leaves_the_optimisation_alone(cli, arguments):
    found = cli("fit", *arguments, "--json").json
    overrides = found["overrides"]
    assert not [
        each for each in overrides if re.search(r"batch_size=|_length|algorithm|optim\.|lora|\.n=", each)
    ]
    assert not memory_problems(checked := cli("check", *arguments, *overrides, "--json"))
    assert checked.status == 0
    usage = cli("memory", *arguments, *overrides, "--json").json
    assert usage["peak_gib"] == found["peak_gib"] <= 0.9 * usage["limit_gib"]
    assert cli("fit", *arguments, *overrides, "--json").json["overrides"] == []


def test_fit_names_the_smallest_hardware_and_that_advice_works(cli):
    large = ["--model", "Qwen/Qwen2.5-7B-Instruct"]
    refused = cli("fit", *L4, *large, "--json")
    assert refused.status == 2
    flags = shlex.split(re.search(r"--target .*\d", refused.json["problems"][0]["fix"])[0])
    assert cli("fit", "verl-gsm8k-ppo", *flags, *large).status == 0
    assert cli("fit", *L4, "--hardware", "h100x1", *large).status == 2
