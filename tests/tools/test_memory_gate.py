"""The gate's baselines, caching and evidence. tests/e2e/test_verl_memory.py has the real probe."""

import json
import shutil

import pytest

from rl_recipes.estimates import exact
from rl_recipes.estimates.usage import GIB
from rl_recipes.images import bundle
from support import ROOT

GATE = ["bench", "--memory"]
TARGET = ["mine", "--target", "l4x1"]
BUDGET = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
BASELINE = "benchmarks/baselines/mine/v1/l4x1.json"


class Probe:
    """Stands in for the trainer's environment, and answers with the sizes that a test sets."""

    def __init__(self):
        self.sizes = {"rollout": 1, "log-probs": 5, "actor update": 10}
        self.calls = []

    def __call__(self, job, probe, previous, log):
        self.calls.append((job.target, previous))
        phases = {name: {"weights": round(size * GIB)} for name, size in self.sizes.items()}
        return {"phases": phases, "vllm": {"weights": GIB, "kv_bytes_per_token": 1024}, "substitutes": []}


@pytest.fixture
def probe(cli, repository, monkeypatch):
    """A user's repository with one recipe, whose baselines are accepted."""
    ignore = shutil.ignore_patterns("evidence.json", "recipe.lock")
    shutil.copytree(ROOT / "recipes/verl-gsm8k-ppo/v1", repository / "recipes/mine/v1", ignore=ignore)
    monkeypatch.setenv("RECIPE_CACHE", str(repository / "cache"))
    monkeypatch.setattr(exact, "_run", stand_in := Probe())
    assert cli(*GATE, "--accept").status == 0
    assert [target for target, _ in stand_in.calls] == ["l4x1", "h100x1"]
    shutil.rmtree(repository / "cache")
    stand_in.calls.clear()
    return stand_in


@pytest.fixture
def trainer_code(tmp_path_factory, monkeypatch):
    copy = shutil.copytree(ROOT / "src/rl_trainer", tmp_path_factory.mktemp("code") / "rl_trainer")
    monkeypatch.setattr(bundle, "_PACKAGE", copy)
    return copy


def evidence(cli):
    targets = cli("show", "mine", "--json").json["targets"]
    return {
        target["name"]: (target["evidence"], target["stale"]) for target in targets if target["name"] != "cpu"
    }


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_nothing_is_recomputed_until_it_is_asked_for(cli, probe):
    assert cli(*GATE).status == 0
    assert cli("memory", *TARGET, "--exact", "--json").json["method"] == "traced"
    assert probe.calls == []
    assert evidence(cli) == {"l4x1": ("traced", False), "h100x1": ("traced", False)}
    assert cli(*GATE, "--recompute").status == 0
    assert probe.calls == [("l4x1", None), ("h100x1", None)]


def test_a_changed_target_is_recomputed_once_with_its_earlier_result(cli, probe, repository):
    edit(repository / "recipes/mine/v1/recipe.yaml", f"{BUDGET}: 16384", f"{BUDGET}: 8192")
    assert [cli(*GATE).status, cli(*GATE).status] == [0, 0]
    assert probe.calls == [("l4x1", json.loads((repository / BASELINE).read_text())["reading"]["result"])]
    assert evidence(cli) == {"l4x1": ("traced", True), "h100x1": ("traced", False)}


@pytest.mark.parametrize(
    ("file", "matters"),
    [("verl/attention.py", True), ("verl/cpu/generate.py", False), ("supervise.py", False)],
)
def test_only_code_that_the_probe_runs_counts(cli, probe, trainer_code, file, matters):
    with (trainer_code / file).open("a") as source:
        source.write("CHANGED = True\n")
    assert cli(*GATE).status == 0
    assert len(probe.calls) == 2 * matters
    assert evidence(cli)["l4x1"] == ("traced", False)  # The gate probes again, so evidence outlasts code.


@pytest.mark.parametrize(("size", "status"), [(4, 0), (5.049, 0), (5.051, 1)])
def test_growth_above_one_percent_fails_in_any_phase(cli, probe, size, status):
    probe.sizes["log-probs"] = size
    result = cli(*GATE, *TARGET, f"{BUDGET}=4096")
    assert result.status == status
    assert ("The log-probs phase grew by 1.0%" in result.out) is bool(status)


def test_growth_passes_once_it_is_accepted(cli, probe):
    probe.sizes["critic update"] = 3
    assert "critic update phase is new" in cli(*GATE, "--recompute").out
    assert cli(*GATE, "--accept", "--recompute").status == 0
    assert cli(*GATE, "--recompute").status == 0


def test_a_copy_of_the_shipped_images_needs_no_new_probe(cli, probe, repository):
    shutil.copytree(ROOT / "images", repository / "images")
    assert cli(*GATE).status == 0
    assert not probe.calls


def test_accepting_rewrites_the_readmes_table(cli, probe, repository):
    readme = repository / "README.md"
    readme.write_text("<!-- evidence -->\n<!-- /evidence -->\n")
    assert cli(*GATE, "--accept").status == 0
    assert "| traced |" in readme.read_text()


def test_figures_over_the_limit_cannot_be_accepted(cli, probe, repository):
    before = (repository / BASELINE).read_text()
    probe.sizes["actor update"] = 30
    result = cli(*GATE, "--accept", "--recompute", "--json")
    assert result.status == 1
    assert [target["ok"] for target in result.json["targets"]] == [False, True]
    assert "actor update" in result.json["problems"][0]["message"]
    assert (repository / BASELINE).read_text() == before


def test_leaving_the_model_does_not_get_past_the_gate(cli, probe):
    assert cli(*GATE, *TARGET, "actor_rollout_ref.rollout.quantization=fp8").status == 1


def test_a_missing_baseline_fails(cli, probe, repository):
    (repository / BASELINE).unlink()
    result = cli(*GATE)
    assert result.status == 1
    assert "--accept" in result.out


@pytest.mark.parametrize("text", ["", "[]", '{"phases": 1}', '{"format_version": 99}'])
@pytest.mark.parametrize(
    ("file", "command"), [(BASELINE, GATE), ("recipes/mine/v1/evidence.json", ["show", "mine"])]
)
def test_a_damaged_file_is_refused(cli, probe, repository, file, command, text):
    (repository / file).write_text(text)
    result = cli(*command)
    assert result.status == 2
    assert file in result.err


@pytest.mark.parametrize(
    "arguments", [[*TARGET, f"{BUDGET}=4096"], [*TARGET, "--hardware", "h200x1"], ["verl-gsm8k-grpo"]]
)
def test_only_a_repositorys_own_unchanged_targets_are_accepted(cli, probe, arguments):
    assert cli(*GATE, "--accept", *arguments).status == 2
