"""Which of a batch's episodes are used, and what the run keeps of them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

from rl_trainer import metrics

FORMAT_VERSION = 1
_CAUSES_KEPT = 3

Outcome = Mapping[str, Any]
"""`failure`; or `ending`, `figures`, `turns`, `sampled_tokens` and `messages`."""


class TooManyFailuresError(RuntimeError):
    """The message ends with the commonest cause."""


def usable(outcomes: Sequence[Outcome], groups: Sequence[Hashable], *, training: bool) -> list[int]:
    """Return the places of the episodes to use.

    GRPO takes the baseline of a group of one to be 0. So the last episode of a group that failures have
    emptied would be reinforced by its raw reward, and is left out too.
    """
    scored = [place for place, outcome in enumerate(outcomes) if "failure" not in outcome]
    group_sizes, survivors = Counter(groups), Counter(groups[place] for place in scored)
    comparable = {group for group, size in group_sizes.items() if survivors[group] >= min(2, size)}
    return [place for place in scored if not training or groups[place] in comparable]


def summary(outcomes: Sequence[Outcome], used: int) -> dict[str, Any]:
    """Return a line of episodes.jsonl, less its step."""
    scored = [outcome for outcome in outcomes if "failure" not in outcome]
    scored.sort(key=lambda outcome: -outcome["figures"]["score"])
    causes = Counter(outcome["failure"] for outcome in outcomes if "failure" in outcome)
    figures = defaultdict(list)
    for outcome in scored:
        for name, value in {"turns": outcome["turns"], **outcome["figures"]}.items():
            figures[name].append(value)
    shown = dict.fromkeys([0, len(scored) // 2, len(scored) - 1] if scored else [])
    return {
        "format_version": FORMAT_VERSION,
        "completed": len(scored),
        "failed": causes.total(),
        "used": used,
        "causes": dict(causes.most_common(_CAUSES_KEPT)),
        "endings": dict(Counter(outcome["ending"] for outcome in scored)),
        "means": {name: fmean(values) for name, values in figures.items()},
        "sampled_tokens": sum(outcome["sampled_tokens"] for outcome in scored),
        "transcripts": [_transcript(scored[place]) for place in shown],
    }


def require_enough(line: Mapping[str, Any], max_failure_rate: float) -> None:
    total = line["completed"] + line["failed"]
    if line["failed"] > max_failure_rate * total or (line["failed"] and not line["used"]):
        allowed = f"environment.max_failure_rate allows {max_failure_rate:.0%}"
        reason = allowed if line["failed"] > max_failure_rate * total else "no group is left to learn from"
        cause = next(iter(line["causes"]))
        raise TooManyFailuresError(
            f"{line['failed']} of {total} episodes failed, and {reason}. Most often in {cause}"
        )


def _transcript(outcome: Outcome) -> dict[str, Any]:
    messages = [
        {"role": message["role"], "content": metrics.shortened(str(message["content"]))}
        for message in outcome["messages"]
    ]
    return {"reward": outcome["figures"]["score"], "ending": outcome["ending"], "messages": messages}
