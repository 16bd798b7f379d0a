"""Only a framework's own package knows its setting keys and its metric names."""

import ast
import json
import re

import pytest

from rl_recipes.base import schema
from rl_recipes.frameworks.verl.logs import METRICS
from support import ROOT

HOST = ROOT / "src/rl_recipes"
# Two parts of a dotted name, as in `trainer.save_freq` or `actor_rollout_ref.rollout`.
DOTTED = re.compile(r"(?<![\w./-])(\w+\.\w+)")
# The groups under which verl and Tunix log, as in `critic/score/mean` or `rewards/train/mean`.
GROUPS = {name.partition("/")[0] for name in METRICS} | {"val-core", "val-aux", "global_seqlen", "rewards"}
METRIC = re.compile(rf"(?<![\w./-])(?:{'|'.join(GROUPS)})/\w*")


@pytest.fixture(scope="module")
def keys():
    """The first two parts of every key that has a default in a shipped image's schema."""
    schemas = [json.loads(path.read_bytes()) for path in ROOT.glob("images/*/*/schema.json")]
    return {".".join(key.split(".")[:2]) for each in schemas for key in schema.defaults(each)}


def framework_names(source, keys):
    """Return the keys and metric names in the strings of a module, but for its docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    text = "\n".join(each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in constants)
    return keys.intersection(DOTTED.findall(text)) | set(METRIC.findall(text))


def test_no_other_package_has_a_frameworks_keys_or_metric_names(keys):
    found = {
        path.relative_to(HOST).as_posix(): names
        for path in HOST.rglob("*.py")
        if not path.is_relative_to(HOST / "frameworks") and (names := framework_names(path.read_text(), keys))
    }
    assert found == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ('KEY = "trainer.save_freq"', "trainer.save_freq"),
        ('fix = f"Halve actor_rollout_ref.actor.{key}."', "actor_rollout_ref.actor"),
        ('settings.get("rl_training_config.max_steps")', "rl_training_config.max_steps"),
        ('MARK = b"critic/score/mean"', "critic/score"),
        ('native["actor/train/loss"]', "actor/train"),
    ],
)
def test_a_key_or_a_metric_name_is_found_in_any_string(keys, source, name):
    assert framework_names(source, keys) == {name}
