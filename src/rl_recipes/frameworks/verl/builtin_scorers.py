"""With no reward named, verl picks one of its own scorers by each row's data_source."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from rl_recipes.base.problems import Problem, choose_from
from rl_recipes.frameworks.verl import scoring
from rl_recipes.frameworks.verl.layout import Layout
from rl_recipes.frameworks.verl.paths import REWARD_KEY
from rl_recipes.frameworks.verl.references import UnknownValue
from rl_recipes.frameworks.verl.rules import rewards
from rl_recipes.frameworks.verl.rules.wording import suggest
from rl_recipes.images import contents
from rl_recipes.inputs.data.convert import UNNAMED_SOURCE
from rl_recipes.inputs.data.examples import Examples
from rl_recipes.inputs.data.spool import Example
from rl_recipes.jobs import reward_packages

UNDECLARED_IMPORTS = {
    "verl.utils.reward_score.geo3k": "mathruler",
    "verl.utils.reward_score.math_verify": "math_verify",
    "verl.utils.reward_score.prime_math": "pylatexenc",
}

VERSION = "0.9.1"
"""Another version of verl, or a fork, may have other scorers."""

_NUMINA = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_SEARCH = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
# Module in verl.utils.reward_score -> the values of data_source that it scores.
SCORERS = {
    "gsm8k": ("openai/gsm8k",),
    "math_reward": ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"),
    "math_dapo": ("math_dapo", "math", "math_dapo_reasoning", "aime"),
    "prime_math": tuple(f"numina_{name}" for name in _NUMINA),
    "prime_code": ("codecontests", "apps", "codeforces", "taco"),
    "geo3k": ("hiyouga/geometry3k",),
    "search_r1_like_qa_em": tuple(f"searchR1_{name}" for name in _SEARCH),
}
_BY_SOURCE = {source: scorer for scorer, sources in SCORERS.items() for source in sources}


def check(layout: Layout, rows: Examples) -> list[Problem]:
    """List the reasons why verl's own scorers, if the job relies on them, could not score these rows."""
    problems, declared = [], layout.job.declared
    if declared.get(REWARD_KEY, "") is None and rows.train[0].data_source == UNNAMED_SOURCE:
        message = "No reward is named, and the rows have no data_source by which verl could pick one."
        problems.append(declared.problem(REWARD_KEY, message, "Name a file with a compute_score function."))
    with suppress(UnknownValue):
        problems.extend(_source_problems(layout, rows))
    return problems


def _source_problems(layout: Layout, rows: Examples) -> Iterator[Problem]:
    config, image = layout.config, layout.job.image
    if image.packages.get("verl") != VERSION or image.prebuilt or config["data.custom_cls.path"]:
        return
    if not scoring.uses_verls_scorers(layout):
        return
    validates = config["trainer.val_before_train"] or config["trainer.test_freq"] > 0
    trained = _first_of_each_source(rows.train)
    for source, row in (_first_of_each_source(rows.validation if validates else ()) | trained).items():
        if source != UNNAMED_SOURCE:  # Rows that have none get other advice.
            yield from _can_be_scored(layout, row)
    metric = config[rewards.METRIC]
    if rewards.filters_groups(layout) and metric in scoring.DAPO_SCORER.keys - {"acc"}:
        for source in sorted(each for each in trained if scorer_of(each) not in ("math_dapo", None))[:1]:
            message = f"filter_groups goes by {metric}, and verl's scorer for {source} gives only acc."
            yield config.problem(rewards.METRIC, message, suggest({rewards.METRIC: "acc"}))


def scorer_of(source: str) -> str | None:
    return _BY_SOURCE.get("aime" if source.startswith("aime") else source)


def _first_of_each_source(rows: Iterable[Example]) -> dict[str, Example]:
    first: dict[str, Example] = {}
    for row in rows:
        first.setdefault(row.data_source, row)
    return first


def _can_be_scored(layout: Layout, row: Example) -> Iterator[Problem]:
    source, image = row.data_source, layout.job.image
    scorer = scorer_of(source)
    name = UNDECLARED_IMPORTS.get(f"verl.utils.reward_score.{scorer}")
    if scorer is None:
        message = f"No reward is named, and verl has no scorer of its own for the data_source {source}."
        fix = f"Name a reward with {REWARD_KEY}, or change the data_source. {choose_from(source, _BY_SOURCE)}"
        yield Problem(key="data", message=message, fix=fix, origin=row.origin)
    elif name and not contents.has(image, name):
        message = f"verl's scorer for {source} needs {name}, which the image {image} does not have."
        fix = reward_packages.fix_for_missing(name)
        yield Problem(key="reward", message=message, fix=fix, origin=row.origin)
