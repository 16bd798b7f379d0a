"""GSM8K: grade-school word problems whose answer is one number, written after `####`.

Only the standard library is imported, because the runner reads this file to prepare data and both
frameworks import it to score responses.
"""

import random
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

DATA_SOURCE = "gsm8k"
COLUMNS = {"question": ["problem", "prompt"], "answer": ["solution"]}
"""The columns that `example` reads, each with the other names that it may have in a file."""

# The wording of verl's published run, so that scores can be compared with it.
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'

_DIGITS = r"(?>\d{1,3}(?:,\d{3})+(?!\d)|\d{1,30})(?:\.\d{1,30})?+|\.\d{1,30}+"
# A whole number only: the 1 of 1/2 or of 1,5 is not an answer.
_NUMBER = rf"(-?\$?(?:{_DIGITS}))(?!\d|[.,/]\d)"
_MARKED = re.compile(rf"####[ \t]*{_NUMBER}")
_ANYWHERE = re.compile(rf"(?<![\d/])(?<!\d[.,]){_NUMBER}")
_REFERENCE = re.compile(rf"[-+]?\$?-?(?:{_DIGITS})(?:[eE][-+]?\d\d?)?")


def example(row: Mapping[str, Any]) -> tuple[str, str]:
    """The prompt and the ground truth. The answer may be a worked solution or the bare number."""
    answer = str(row["answer"]).rpartition("####")[2].strip().replace("\N{MINUS SIGN}", "-")
    if not _REFERENCE.fullmatch(answer) or answer.count("-") > 1 + ("e-" in answer.lower()):
        raise ValueError(f"the answer {answer[-60:]!r} is not a number such as 1200, 1,200 or 0.5")
    return f"{str(row['question']).strip()} {INSTRUCTION}", f"{_value(answer).normalize():f}"


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    *,
    lenient_credit: float = 0.0,
    format_credit: float = 0.0,
    near_credit: float = 0.0,
) -> dict[str, float]:
    """Score 1 for the right number after the last `####`; otherwise the sum of the credits earned.

    `lenient_credit` is for the right number without the marker, `format_credit` for the marker with a
    wrong number, and `near_credit` is scaled by how close a wrong number is. They give a model that is
    rarely right something to learn from.
    """
    truth = _value(str(ground_truth))
    marked = _last(_MARKED, solution_str)
    given = _last(_ANYWHERE, solution_str) if marked is None else marked
    strict, lenient, formatted = marked == truth, given == truth, marked is not None
    if strict:
        score = 1.0
    else:
        score = lenient_credit * lenient + format_credit * formatted + near_credit * _closeness(given, truth)
    return {"score": score, "strict": float(strict), "lenient": float(lenient), "format": float(formatted)}


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


def _last(pattern: re.Pattern[str], text: str) -> Decimal | None:
    found = pattern.findall(text)
    return _value(found[-1]) if found else None


def _closeness(given: Decimal | None, truth: Decimal) -> float:
    """1 at the truth, falling towards 0 with the relative error."""
    return 0.0 if given is None else float(1 / (1 + abs(given - truth) / max(abs(truth), Decimal(1))))


_NAMES = ["Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana"]
_THINGS = ["apples", "books", "coins", "eggs", "pens", "shells"]
_STORIES = [
    ("{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?", "+"),
    ("{name} has {a} {things} and gives {b} away. How many {things} are left?", "-"),
    ("{name} has {a} boxes with {b} {things} in each. How many {things} is that?", "*"),
]


def generate() -> Iterator[dict[str, str]]:
    """Distinct one-step problems in GSM8K's format, always in the same order, for runs with no download."""
    problems = [
        {
            "question": story.format(name=name, things=things, a=a, b=b),
            "answer": f"{a} {sign} {b} = {result}\n#### {result}",
        }
        for story, sign in _STORIES
        for a in range(3, 10)
        for b in range(2, a)
        for result in [{"+": a + b, "-": a - b, "*": a * b}[sign]]
        for name in _NAMES
        for things in _THINGS
    ]
    # Of the `random` module, only `random()` promises the same sequence in every Python version.
    draw = random.Random(0).random
    yield from sorted(problems, key=lambda _: draw())
