"""A recipe's data and reward on a few rows, with no trainer."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from types import ModuleType
from typing import Any

from rl_recipes import bundle, check, environments, frameworks, hub, own_files
from rl_recipes.data import examples, prompts, tasks
from rl_recipes.data.examples import Example
from rl_recipes.documents import short
from rl_recipes.job import Job
from rl_recipes.problems import Problem, Refused, refusal, refuse_errors

TIMEOUT_S = 120


@dataclass(frozen=True)
class Score:
    response: str
    reward: float | None
    """None if the function raised, or returned no finite number."""
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Sample:
    origin: str
    prompt: str
    length: int
    ground_truth: Any
    extra_info: dict[str, Any]
    scores: list[Score]


@dataclass(frozen=True, kw_only=True)
class Trial:
    data: str
    train_rows: int
    validation_rows: int
    unit: str
    """Of the lengths: `tokens`, or `words` where the model's tokenizer is out of reach."""
    prompt_lengths: dict[str, int]
    reward: str
    samples: list[Sample]
    problems: list[Problem]


def run(job: Job, rows: int, responses: Sequence[str] = ()) -> Trial:
    assert job.recipe and job.data
    framework = frameworks.load(job.framework)
    refuse_errors(problem for problem in own_files.absent(job) if problem.key != framework.MODEL_KEY)
    loaded, tokenizer = examples.load(job.data, job.recipe.task_files), _tokenizer(job)
    everything = loaded.train + loaded.validation
    tokens = prompts.token_counts(everything, tokenizer) if tokenizer else None
    lengths = tokens or prompts.word_counts(everything)
    limits = framework.data_limits(job)

    indices = sorted({len(loaded.train) * place // rows for place in range(rows)})
    chosen = [loaded.train[index] for index in indices]
    render = prompts.template(tokenizer) if tokenizer and tokens else _plain
    # As the trainer will pass them: through JSON, and with the columns of all rows made alike.
    as_rows = [row for index, row in enumerate(examples.as_rows(loaded.train)) if index in indices]
    task = tasks.load(job.recipe.task_files)
    calls = [
        {"row": row, "responses": [*responses, *_probes(each, task)]}
        for row, each in zip(as_rows, chosen, strict=True)
    ]
    results, unscored = _score(job, calls)
    samples = [
        Sample(
            origin=example.origin,
            prompt=render(example.prompt),
            length=lengths[index],
            ground_truth=example.ground_truth,
            extra_info=json.loads(json.dumps(dict(example.extra), default=lambda value: repr(value)[:80])),
            scores=[Score(each["response"], each.get("reward"), each.get("details", {})) for each in scored],
        )
        for index, example, scored in zip(indices, chosen, results, strict=True)
    ]
    reward = framework.named(job).reward
    arguments = ", ".join(f"{name}={value!r}" for name, value in reward.kwargs.items())
    return Trial(
        data=str(job.data),
        train_rows=len(loaded.train),
        validation_rows=len(loaded.validation),
        unit="tokens" if tokens else "words",
        prompt_lengths={"shortest": min(lengths), "median": median_low(lengths), "longest": max(lengths)}
        | ({"limit": limits.prompt_tokens} if limits and tokens else {}),
        reward=f"{reward.module}.{reward.function}({arguments})",
        samples=samples,
        problems=[*check.check_examples(job, loaded, tokenizer), *unscored, *_faults(job, chosen, results)],
    )


def _tokenizer(job: Job) -> Path | None:
    try:
        return job.model.folder or hub.fetch_model(job.model.id, job.model.revision, weights=False)
    except Refused:  # The data's rules warn of it.
        return None


def _plain(messages: list[dict[str, Any]]) -> str:
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in messages)


def _probes(example: Example, task: ModuleType) -> list[str]:
    """The truth in the usual answer formats, a wrong answer, and the empty text that a model can emit."""
    truth = example.ground_truth
    if hasattr(task, "probes"):
        try:
            return [*map(str, task.probes(truth, example.extra)), ""]
        except Exception as error:
            raise tasks.failure(error, Path(str(task.__file__)), "Mend the task's `probes`.") from None
    text = truth if isinstance(truth, str) else json.dumps(truth, default=str)
    return [text, f"#### {text}", f"\\boxed{{{text}}}", "I do not know.", ""]


def _score(job: Job, calls: list[dict[str, Any]]) -> tuple[list[list[dict[str, Any]]], list[Problem]]:
    """In a process of its own: this Python if it has what the reward imports, or else the trainer's."""
    reward = frameworks.load(job.framework).named(job).reward
    request = {
        "module": reward.module,
        "function": reward.function,
        "kwargs": dict(reward.kwargs),
        "calls": calls,
    }
    pythons = [Path(sys.executable)]
    if environments.is_built(job.image.requirements, job.image.python):
        pythons.append(environments.folder(job.image.requirements, job.image.python) / "bin/python")
    with tempfile.TemporaryDirectory() as code:
        bundle.write(bundle.files(job), Path(code))
        for python in pythons:
            results = _ask(python, Path(code), request)
            missing = next(
                (each["error"] for scored in results for each in scored if each.get("import")), None
            )
            if not missing or python is not pythons[0]:
                return results, []
    message = f"It was not tried, as it needs the trainer's environment: {missing}."
    problem = Problem(severity="warning", key="reward", message=message, fix="Run `recipe prepare` first.")
    return [[] for _ in calls], [problem]


def _ask(python: Path, code: Path, request: dict[str, Any]) -> list[list[dict[str, Any]]]:
    variables = os.environ | {"PYTHONPATH": str(code), "HF_HUB_OFFLINE": "1"}
    command = [str(python), "-m", "rl_trainer.score", "scores.json"]
    try:
        text = json.dumps(request, default=str).encode()
        # What the reward prints goes to standard error, so that it cannot spoil a JSON document.
        ended = subprocess.run(command, input=text, stdout=2, cwd=code, env=variables, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        message = f"It has not returned after {TIMEOUT_S} seconds."
        raise refusal("reward", message, "Give whatever it waits for a timeout.") from None
    if ended.returncode or not (code / "scores.json").exists():
        raise refusal("reward", f"Its process ended with {ended.returncode}.", "Return a score instead.")
    results: list[list[dict[str, Any]]] = json.loads((code / "scores.json").read_bytes())
    return results


def _faults(job: Job, chosen: list[Example], results: list[list[dict[str, Any]]]) -> Iterator[Problem]:
    files = job.recipe.task_files if job.recipe else {}
    seen = set()
    for example, scored in zip(chosen, results, strict=True):
        for each in scored:
            if "error" in each and (place := (each["file"], each["line"])) not in seen:
                seen.add(place)
                yield Problem(
                    key="reward",
                    origin=f"{short(files[place[0]])}:{place[1]}" if place[0] in files else None,
                    message=f"Scoring {each['response'][:60]!r} for {example.origin}: {each['error']}",
                    fix="Return a finite number for any text at all; a run stops at the first error.",
                )
    rewards = {each["reward"] for scored in results for each in scored if "reward" in each}
    if len(rewards) == 1 and not seen:
        message = f"Every response above scores {rewards.pop():.3g}, and RL learns only from differences."
        fix = "Check with --response that a good answer scores more than a bad one."
        yield Problem(severity="warning", key="reward", message=message, fix=fix)
