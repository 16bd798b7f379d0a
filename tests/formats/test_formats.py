"""Each stored format's one definition gives its loader, its validation and its JSON Schema."""

import json
from dataclasses import asdict

import pytest
from jsonschema import Draft202012Validator

from rl_recipes import formats
from rl_recipes.base.problems import Refused
from rl_recipes.formats import site
from rl_recipes.images import digests
from rl_recipes.jobs.recipe_file import RecipeFile
from rl_recipes.tools import schemas
from support import ROOT

STORED = ROOT / "tests/releases/stored"
RECIPE = """\
format_version: 1
framework: verl
model: {id: a/b}
data:
  hub: {id: a/rows, revision: "0123456789012345678901234567890123456789", train: [a.jsonl, b.jsonl]}
targets:
  cpu:
    hardware: cpu
    image: verl-cpu@v1
    overrides:
"""


def load(tmp_path, name, text):
    (path := tmp_path / f"{name}.yaml").write_text(text)
    return formats.load(path, name)


@pytest.mark.parametrize("name", schemas.HAND_WRITTEN)
def test_a_committed_schema_is_what_its_definition_gives(name):
    committed = json.loads(formats.schema_path(name).read_bytes())
    assert committed == schemas.schema(name), "Run `python -m rl_recipes.tools.schemas`."
    assert all(key.keys() & {"description", "$ref"} for key in committed["properties"].values())


@pytest.mark.parametrize(
    ("name", "folder", "pattern"),
    [
        ("baseline", ROOT, "benchmarks/baselines/*/*/*.json"),
        ("benchmark", STORED, "benchmarks/results/*.jsonl"),
        ("evidence", STORED, "recipes/*/*/evidence.json"),
        ("image-lock", ROOT, "images/*/*/image.lock"),
        ("recipe-lock", STORED, "recipes/*/*/recipe.lock"),
        ("released-lock", STORED, "recipes/released.lock"),
        ("run", STORED, "*/*/run.json"),
    ],
)
def test_stored_files_match_their_formats_schema(name, folder, pattern):
    validator, paths = Draft202012Validator(schemas.schema(name)), list(folder.glob(pattern))
    assert paths
    for path in paths:
        for text in path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]:
            validator.validate(tree := json.loads(text))
            assert not validator.is_valid(dict.fromkeys(tree, 0.5) | {"format_version": 1})


def test_a_recipe_becomes_typed_values(tmp_path):
    file = formats.build(RecipeFile, load(tmp_path, "recipe", RECIPE).tree)
    assert (file.model.id, file.data.hub.train, file.secrets) == ("a/b", ["a.jsonl", "b.jsonl"], ())
    assert (file.targets["cpu"].image, file.targets["cpu"].overrides) == ("verl-cpu@v1", None)


@pytest.mark.parametrize(
    ("name", "text", "key", "line", "fix"),
    [
        ("recipe", RECIPE + '    nodes: "3"', "targets.cpu.nodes", 11, "Give the number of nodes."),
        ("recipe", RECIPE + "    nodes:", "targets.cpu.nodes", 11, "Give the number of nodes."),
        ("recipe", RECIPE + "    node: 3", "targets.cpu.node", 11, "Did you mean nodes?"),
        ("recipe", RECIPE + "    data: {}", "targets.cpu.data", 11, "exactly one of path"),
        ("recipe", RECIPE + "expect: {source: a, metric: b}", "expect", 11, "what a good run reaches"),
        ("recipe", RECIPE.replace("train:", "unused: [], train:"), "data.hub.unused", 5, "Use id, "),
        ("image", "format_version: 1\npython: 3.12", "python", 2, "in quotes"),
        ("image", "format_version: 1\nrdma: 1", "rdma", 2, "Write true"),
        ("image", "format_version: 1\nlayers: {Torch: []}", "layers", 2, "lower-case"),
        ("site", "format_version: 1\nresources: {cpu: 0}", "resources.cpu", 2, "Cores."),
        ("site", "format_version: 1\nuser: me", "user", 2, "Use format_version, "),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_its_fields_own_fix(tmp_path, name, text, key, line, fix):
    with pytest.raises(Refused) as refused:
        load(tmp_path, name, text)
    (problem,) = refused.value.problems
    assert problem.key == key and problem.origin.endswith(f"{name}.yaml:{line}")
    assert fix in problem.fix


def test_a_site_comes_back_whole_from_its_json():
    loaded = site.load({"site": STORED / "kubernetes-site.yaml"})
    assert loaded != site.Site()
    assert formats.build(site.Site, json.loads(json.dumps(asdict(loaded)))) == loaded


def test_digests_keep_their_json_and_a_damaged_file_is_refused(repository):
    digests.record("a@v1", "a:v1-0", "example.com/a@sha256:0")
    pushed = {"tag": "a:v1-0", "reference": "example.com/a@sha256:0"}
    assert json.loads(digests.path().read_bytes()) == {"format_version": 1, "images": {"a@v1": pushed}}
    assert asdict(digests.last_push("a@v1")) == pushed
    digests.path().write_text('{"images": {"a@v1": "a:v1-0"}}')
    with pytest.raises(Refused, match="recipe image push"):
        digests.last_push("a@v1")
