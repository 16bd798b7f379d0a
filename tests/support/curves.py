"""Reads a run's curve, and compares it with the committed one. docs/reference-curves.md gives the reasons."""

import hashlib
import json
import math
from collections import Counter

from rl_recipes.jobs.reference_curves import FOLDER
from support import curve_runs, real

STEPS = 4
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-5
"""For figures that are 0 but for rounding, such as the first KL."""

FIGURES = ["reward", "response_tokens", "loss", "grad_norm", "kl"]
NATIVE_FIGURES = ["actor/entropy", "critic/vf_loss", "critic/grad_norm"]

ADVICE = (
    "The code now trains differently, and so would every released recipe on this path. If you did not mean "
    "that, undo the change. If you did, record the curves again, which makes those recipes' evidence stale:\n"
    "    RECORD_CURVES=1 hatch run e2e tests/e2e/test_reference_curves.py"
)


def of_run(run, path):
    """Return the figures of a run's first steps, each with a short hash of every response that it sampled."""
    curve = []
    for line, rollouts in zip(real.series(run)[:STEPS], curve_runs.rollouts(run, path)[:STEPS], strict=True):
        figures = {name: line[name] for name in FIGURES if line[name] is not None}
        figures |= {name: line["native"][name] for name in NATIVE_FIGURES if name in line["native"]}
        hashes = sorted(hashlib.sha256(rollout.encode()).hexdigest()[:4] for rollout in rollouts)
        curve.append(figures | {"responses": " ".join(hashes)})
    return curve


def load(path):
    return json.loads((FOLDER / f"{path}.json").read_text())


def record(path, curve):
    """Write the curve, unless the committed one holds: a change in the last digits would stale evidence."""
    file = FOLDER / f"{path}.json"
    if file.exists() and not differences(load(path), curve):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(curve, indent=2) + "\n")


def compare(path, expected, actual):
    """Assert that the curves agree, and return the number of steps that could be compared.

    Another processor's rounding can carry one random draw across the border between two tokens. That changes
    exactly one response, and with it every later figure, so the comparison ends there.
    """
    assert len(actual) == len(expected), f"{path} has {len(actual)} steps, not {len(expected)}. {ADVICE}"
    changed = [_changed_responses(*pair) for pair in zip(expected, actual, strict=True)]
    steps = next((index for index, count in enumerate(changed) if count), len(changed))
    if changed[steps : steps + 1] != [1]:
        steps = len(changed)
    found = differences(expected[:steps], actual[:steps])
    assert not found, "\n".join([f"The run left its curve, {FOLDER / path}.json.", *found, ADVICE])
    return steps


def differences(expected, actual):
    """Describe each figure that is out of tolerance at the first step that has any."""
    if len(actual) != len(expected):
        return [f"there are {len(actual)} steps, and the curve has {len(expected)}"]
    for step, (reference, measured) in enumerate(zip(expected, actual, strict=True), 1):
        found = [
            f"step {step}: {name} is {measured.get(name)}, and the curve has {reference.get(name)}"
            for name in reference | measured
            if name != "responses" and not _is_close(reference.get(name), measured.get(name))
        ]
        if count := _changed_responses(reference, measured):
            found.append(f"step {step}: {count} of the sampled responses differ")
        if found:
            return found
    return []


def _is_close(reference, measured):
    return all(isinstance(value, int | float) for value in (reference, measured)) and math.isclose(
        reference, measured, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE
    )


def _changed_responses(reference, measured):
    before, after = (Counter(step["responses"].split()) for step in (reference, measured))
    return max((before - after).total(), (after - before).total())
