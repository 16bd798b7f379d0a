import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from rl_recipes.base import documents
from rl_recipes.base.problems import Refused

CLEAN = "actor:\n  lr: 0.000001\n  use_kl: true\nname: 2026-01-31\n"
TREE = {"actor": {"lr": 1e-6, "use_kl": True}, "name": "2026-01-31"}


def load(folder, content):
    path = folder / "h.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return documents.load(path)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("0.000001", "1e-6").replace("true", "True"),
        f"---\n{CLEAN.rstrip()}",
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert load(tmp_path, saved).tree == TREE


def test_each_setting_knows_its_line(tmp_path):
    settings = load(tmp_path, CLEAN.replace("\n", "\r\n") + "critic.lr: 2").settings()
    lines = {key: origin.rpartition(":")[2] for key, origin in settings.origins.items()}
    assert lines == {"actor.lr": "2", "actor.use_kl": "3", "name": "4", "critic.lr": "5"}


def test_a_merged_key_may_be_overridden(tmp_path):
    tree = load(tmp_path, "a: &base {x: 1, y: 2}\nb:\n  <<: *base\n  y: 3\n").tree
    assert tree["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("a:\n  b: 1\n  b: 2\n", 3, "a.b is set twice: here and on line 2"),
        ("a:\n  b: 1\na.b: 2\n", 3, "set twice"),
        ("a:\n\tb: 1\n", 2, "indented with a tab"),
        ("a: 1\nb: [1\nc: 2\n", 3, "not valid YAML"),
        ("a: 1\nb: caf\xe9\n".encode("cp1252"), 2, "not UTF-8"),
        ("a: 1\nb: \x00\n", 2, "not valid YAML"),
        ("a: !!python/object/apply:os.getpid []\n", 1, "not supported"),
        ("a: !!int x\n", 1, "not a valid int"),
        ("- a\n", 1, "not a mapping"),
        ("a: &a [*a]\n", 1, "levels deep"),
        pytest.param("a: " + "[" * 2000, 1, "levels deep", id="deep"),
        pytest.param(BOMB, 1, "aliases expanded", id="aliases"),
        pytest.param("#" * (documents.MAX_BYTES + 1), 1, "larger than 128 KiB", id="large"),
    ],
)
def test_mistakes_are_refused_with_their_line(tmp_path, content, line, words):
    with pytest.raises(Refused) as refused:
        load(tmp_path, content)
    (problem,) = refused.value.problems
    assert problem.origin.endswith(f"h.yaml:{line}")
    assert words in problem.message


names = st.text("abc_", min_size=1)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab1e.-:# ")
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=8)


@given(st.dictionaries(names, values))
def test_what_was_written_is_read(tmp_path_factory, tree):
    text = io.StringIO()
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.dump(tree, text)
    assert load(tmp_path_factory.getbasetemp(), text.getvalue()).tree == tree


@given(st.text("ab1: \n\t-[]{}&*<!?|>'\"#%,", max_size=30))
def test_no_text_gives_a_traceback(tmp_path_factory, text):
    try:
        assert isinstance(load(tmp_path_factory.getbasetemp(), text).tree, dict)
    except Refused as refused:
        assert "h.yaml:" in refused.problems[0].origin
