"""`check` gives the right verdict on settings from public scripts and bug reports."""

import json

TUNIX = "tunix-gsm8k-grpo"


def test_reported_verl_mistakes(shared, cli):
    cases = [
        case
        for case in json.loads((shared / "mistakes.json").read_text())
        if case["recipe"].startswith("verl")
    ]
    assert cases
    for case in cases:
        model = ["--model", case["model"]] if "model" in case else []
        where = ["--target", case["target"], "--hardware", case["hardware"]]
        result = cli("check", case["recipe"], *where, *model, *case["overrides"], "--json")
        errors = [problem for problem in result.json["problems"] if problem["severity"] == "error"]
        assert (result.status, bool(errors)) == ((2, True) if case["expect"] == "reject" else (0, False)), (
            case
        )
        if errors:
            assert any(name in each["message"] for name in case["names_one_of"] for each in errors), case


def test_verls_own_examples_are_accepted(shared, cli):
    examples = json.loads((shared / "verl-examples.json").read_text())
    assert examples
    for example in examples:
        where = ["--hardware", f"h100x{example['gpus']}", "--nodes", example["nodes"]]
        result = cli("check", "--framework", "verl", *where, *example["overrides"])
        assert result.status == 0, result.text


def test_reported_settings(shared, cli, monkeypatch):
    monkeypatch.chdir(shared / "reports")
    cases = json.loads((shared / "reports/cases.json").read_text())
    checks = [case for case in cases if case["topic"] == "settings" and case["args"][0] == "check"]
    assert checks
    for case in checks:
        result, expected = cli(*case["args"]), case["expect"]
        assert result.status == expected["exit"], case["id"]
        assert any(words in result.text for words in expected.get("says", [""])), case["id"]


def test_reported_tunix_mistakes(cli, shared):
    cases = [case for case in json.loads((shared / "mistakes.json").read_text()) if case["recipe"] == TUNIX]
    assert cases
    for case in cases:
        model = ["--model", case["model"]] if "model" in case else []
        result = cli("check", TUNIX, "--target", case["target"], *model, *case["overrides"], "--json")
        errors = [problem["key"] for problem in result.json["problems"] if problem["severity"] == "error"]
        if case["expect"] == "accept":
            assert (result.status, errors) == (0, []), case["why"]
        else:
            assert result.status == 2, case["why"]
            assert any(name in key for name in case["names_one_of"] for key in errors), case["why"]
