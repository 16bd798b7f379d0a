"""What `check` tells from a reward's source: the packages that it needs, and the keys that it returns."""

import json
import runpy
from pathlib import Path
from textwrap import dedent

import pytest

from rl_recipes import images
from rl_recipes.base import catalog
from rl_recipes.frameworks.verl import builtin_scorers
from rl_recipes.images import contents, environments
from rl_recipes.inputs.reward import imports, returns
from rl_recipes.inputs.reward.returns import Returns
from support import ROOT, own_images, stand_in, tiny

HPARAMS = {"verl": stand_in.HPARAMS, "tunix": {"batch_size": 8, "rl_training_config": {"max_steps": 2}}}
SIGNATURE = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
SHIPPED = [images.load(str(entry)) for entry in catalog.entries("image") if entry.is_shipped]


def write(code, **others):
    for name, text in {"task": code, **others}.items():
        Path(f"{name}.py").write_text(dedent(text))
    return {path.name: path for path in Path().glob("*.py")}


def found(cli, *arguments):
    problems = cli("check", *arguments, "--json").json["problems"]
    return [each for each in problems if each["key"] in ("reward", "data") or "filter" in each["key"]]


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import a.b, c", {"a.b", "c"}),
        ("def score():\n from a import b", {"a.b"}),
        ("def score(): return judge()\ndef judge():\n import a", {"a"}),
        ("class Judge:\n def ask(self):\n  import a\nJUDGE = Judge()", {"a"}),
        ("def score(): return importlib.import_module('a')", {"a"}),
        ("try:\n import a\nexcept ImportError:\n raise SystemExit('install a')", {"a"}),
        ("def score():\n try:\n  import a\n  return a.f()\n except Exception:\n  return 0.0", {"a"}),
        ("try:\n import a\nexcept ValueError:\n pass", {"a"}),
        ("if TYPE_CHECKING:\n import a, b\ndef score():\n import a", {"a"}),
        ("if not typing.TYPE_CHECKING:\n import a\nelse:\n import b", {"a"}),
        ("try:\n import a\nexcept (OSError, ImportError):\n import b", set()),
        ("try:\n import a\nexcept Exception:\n a = None\ndef score():\n if a:\n  from a import b", set()),
        ("def score():\n try:\n  import a\n except ModuleNotFoundError:\n  return 0.0", set()),
        ("with contextlib.suppress(ImportError):\n import a", set()),
        ("def score():\n if find_spec('a') is None:\n  return 0\n import a", set()),
        ("if sys.version_info < (3, 11):\n import a", set()),
        ("def main():\n import a\nif __name__ == '__main__':\n import b\n main()", set()),
        ("def generate():\n import a\ndef score(model): return model.generate()", set()),
    ],
)
def test_only_imports_that_scoring_depends_on_are_needed(repository, code, needed):
    assert {each.name for each in imports.needed(write(code), "task", "score")} == needed


@pytest.mark.parametrize(
    "code",
    [
        "from helper import judge as score",
        "import helper as h\ndef score(): return h.judge()",
        "def score():\n from helper import judge\n return judge()",
    ],
)
def test_imports_are_followed_through_the_users_modules(repository, code):
    files = write(
        code, helper="import deeper\ndef judge():\n import a\ndef plot():\n import b", deeper="import task, c"
    )
    assert {(each.name, each.origin) for each in imports.needed(files, "task", "score")} == {
        ("a", "helper.py:3"),
        ("c", "deeper.py:1"),
    }


@pytest.mark.parametrize(
    ("name", "has", "lacks"),
    [
        (
            "verl-cpu@v1",
            "yaml PIL.Image google.protobuf transfer_queue dateutil cgi os.path",
            "sklearn jax vllm",
        ),
        (
            "verl-cpu@v1",
            "google torch.nn pkg_resources",
            "google.adk google.cloud.bigquery pyyaml imp rl_recipes",
        ),
        ("verl-adk-cpu@v1", "google.adk.agents google.genai openai", "harbor"),
        ("verl-cuda@v1", "vllm cv2 zmq", "flash_attn"),
        ("tunix-cpu@v1", "tunix jax absl orbax.checkpoint", "torch verl"),
    ],
)
def test_modules_are_told_apart_from_package_names(name, has, lacks):
    locked = images.load(name)
    assert [each for each in has.split() if contents.has(locked, each) is not True] == []
    assert [each for each in lacks.split() if contents.has(locked, each) is not False] == []


def test_a_users_own_package_is_never_taken_for_missing(repository):
    folder = own_images.write(repository, "mine", "scikit-learn\n", extends="tunix-cpu@v1")
    added = "scikit-learn==1.7\nopencv-python==4.12\npython-chess==1.9\nsomething-else==1\n"
    (folder / "requirements.txt").write_text(images.load("tunix-cpu@v1").lock + added)
    own = images.load("mine")
    answers = [contents.has(own, each) for each in ("sklearn", "cv2", "chess", "unheard_of", "torch", "bs4")]
    assert answers == [True, True, True, None, False, False]


@pytest.mark.parametrize("locked", SHIPPED, ids=str)
def test_the_recorded_modules_cover_each_shipped_lock(locked):
    """If this fails, run ci/import-names on the image's site-packages."""
    recorded = json.loads(contents.IMPORT_NAMES.read_text())
    assert set(locked.packages) <= set(recorded)
    sites = list(environments.folder(locked.requirements, locked.python).glob("lib/python*/site-packages"))
    installed = runpy.run_path(str(ROOT / "ci/import-names"))["read"](sites)
    assert {name: names for name, names in installed.items() if not set(names) <= set(recorded[name])} == {}


@pytest.mark.parametrize(("framework", "present"), [("verl", "torch"), ("tunix", "jax")])
def test_a_task_that_needs_a_missing_package_is_refused(cli, repository, framework, present):
    body = f"    import {present}, yaml\n    from sklearn import metrics, svm\n    return 1\n"
    task = f"{tiny.TASK}\n{SIGNATURE}{body}"
    tiny.write_recipe(repository, framework, HPARAMS[framework], task=task)
    (problem,) = found(cli, "tiny")
    assert (problem["severity"], problem["origin"]) == ("error", "recipes/tiny/v1/task.py:14")
    assert f"needs sklearn, which the image {framework}-cpu@v1 does not have" in problem["message"]
    assert "scikit-learn" in problem["fix"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import helper", "needs nltk"),
        ("from verl.utils.reward_score import math_verify", "needs math_verify"),
        ("import mine.rubric", "Your own mine is not carried"),
        ("from . import helper", "relative import"),
    ],
)
def test_a_reward_file_that_could_not_be_imported_is_refused(cli, repository, line, words):
    write("", reward=f"{line}\n{SIGNATURE}    return 1\n", helper="import nltk")
    Path("mine").mkdir()
    Path("mine/__init__.py").touch()
    (problem,) = found(
        cli, "verl-gsm8k-ppo", "--target", "cpu", "reward.custom_reward_function.path=reward.py"
    )
    assert words in problem["message"]


def test_a_reward_named_as_a_module_must_be_in_the_image(cli):
    (problem,) = found(
        cli, "verl-gsm8k-ppo", "--target", "cpu", "reward.custom_reward_function.path=pkg://rubrics"
    )
    assert "needs rubrics" in problem["message"]


def test_an_environments_imports_are_checked(cli, repository):
    assert cli("new", "mine", "--from", "verl-simuser-grpo", "--target", "cpu").status == 0
    task = Path("recipes/mine/v1/task.py")
    head, colon, rest = task.read_text().partition("(agents.Environment")
    bases, _, body = rest.partition(":\n")
    task.write_text(f"{head}{colon}{bases}:\n    def judge(self):\n        import nltk\n{body}")
    (problem,) = found(cli, "mine")
    assert "needs nltk" in problem["message"]


@pytest.mark.parametrize(
    ("source", "overrides", "words"),
    [
        ("openai/gsm8k", "", None),
        ("aime25", "algorithm.filter_groups={enable:true,metric:score}", None),
        ("openai/gsm8k", "algorithm.filter_groups={enable:true,metric:score}", "gives only acc"),
        ("hiyouga/geometry3k", "", "needs mathruler"),
        ("gsm8k", "", "no scorer of its own"),
    ],
)
def test_verls_own_scorers_must_cover_the_rows(cli, repository, source, overrides, words):
    row = {"data_source": source, "reward_model": {"ground_truth": "1"}}
    rows = (json.dumps(row | {"prompt": [{"role": "user", "content": f"say {n}"}]}) for n in range(40))
    Path("rows.jsonl").write_text("\n".join(rows))
    unnamed = {"reward.custom_reward_function.path": None, "actor_rollout_ref.rollout.n": 2}
    tiny.write_recipe(repository, "verl", stand_in.HPARAMS | unnamed)
    problems = found(cli, "tiny", "--data", "rows.jsonl", *overrides.split())
    assert [words in each["message"] for each in problems] == ([True] if words else [])


def test_the_table_of_scorers_is_for_the_shipped_verl():
    assert {each.packages["verl"] for each in SHIPPED if each.framework == "verl"} == {
        builtin_scorers.VERSION
    }


def keys(*names):
    return Returns(keys=frozenset(names))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def score(x): return 1.0 if x else float(x == 2)", Returns(number=True)),
        ("def score(x):\n total = 0\n total += x\n print(total)\n return total", Returns(number=True)),
        ("async def score(x): return dict(score=x, right=x)", keys("score", "right")),
        ("def score(x):\n if x: return 0\n return {'score': x}", Returns(number=True) | keys("score")),
        ("def score(x):\n out = {'score': x}\n out['right'] = x\n return out", keys("score", "right")),
        ("def score(x):\n def inner(): return x\n return {'score': x}", keys("score")),
        ("def grade(x): return {'score': x}\ndef score(x): return grade(x)", keys("score")),
        ("from helper import grade as score", keys("score", "theirs")),
        ("def score(x): return {'score': 1, **x}", None),
        ("def score(x): return {'score': 1} | x", None),
        ("def score(x): return {'score': 1, x: 1}", None),
        ("def score(x):\n out = {'score': 1}\n out.update(x)\n return out", None),
        ("def score(x):\n out = {'score': 1}\n out[x] = 1\n return out", None),
        ("def score(x):\n out = {'score': 1}\n out |= x\n return out", None),
        ("def score(x):\n out = 0\n for out in x: pass\n return out", None),
        ("def score(x):\n if not x: x = 0\n return x", None),
        ("def score(x): return x.grade()", None),
        ("def score(x): return score(x)", None),
        ("@traced\ndef score(x): return 1", None),
        ("def score(x): return 1\nscore = traced(score)", None),
        ("from elsewhere import score", None),
    ],
)
def test_what_a_reward_returns_is_known_or_left_alone(repository, code, expected):
    files = write(code, helper="def grade(x): return {'score': x, 'theirs': x}")
    assert returns.of(files["task.py"], "score", files) == expected


@pytest.mark.parametrize(
    ("result", "metric", "words"),
    [
        ("1.0", "acc", None),
        ("1.0", "score", "does not return"),
        ("{'score': 1, 'right': 1}", "right", None),
        ("{'score': 1, 'right': 1}", "acc", "does not return"),
        ("{'reward': 1}", "reward", "none that it returns has a score"),
        ("extra_info['grade']", "anything", None),
    ],
)
@pytest.mark.parametrize("where", ["verl-gsm8k-grpo --target h100x8", "--framework verl --hardware h100x8"])
def test_groups_are_filtered_by_a_key_that_the_reward_returns(cli, repository, where, result, metric, words):
    write("", reward=f"{SIGNATURE}    return {result}\n")
    settings = [
        f"algorithm.filter_groups={{enable:true,metric:{metric}}}",
        "reward.custom_reward_function.path=reward.py",
    ]
    assert [words in each["message"] for each in found(cli, *where.split(), *settings)] == (
        [True] if words else []
    )
