"""The GPU estimate against recorded traces, published figures, and what must hold for any setting."""

import json
import runpy

from hypothesis import given, settings
from hypothesis import strategies as st

from rl_recipes import checks
from rl_recipes.base.problems import has_errors
from rl_recipes.estimates import verdict
from support import ROOT

GRID = runpy.run_path(str(ROOT / "benchmarks/accuracy/gpu_grid.py"))


def test_the_estimate_against_the_held_out_traces():
    errors = [GRID["errors"](case) for case in json.loads(GRID["RECORD"].read_text())["cases"]]
    assert len(errors) >= 30
    assert sum(abs(peak) <= 0.1 for peak, _, _ in errors) >= 0.9 * len(errors)
    # What docs/memory-accuracy.md reports for the worst phase of each case.
    assert sum(abs(worst) > 0.1 for _, _, worst in errors) <= 2


@given(st.randoms(use_true_random=False))
@settings(max_examples=25)
def test_the_shortest_responses_never_need_more_than_the_longest(rng):
    job = GRID["job_of"](GRID["draw"](rng))
    if not has_errors(checks.check_settings(job)):
        for least, most in zip(
            *(verdict.estimate(job, shortest=flag).phases for flag in (True, False)), strict=True
        ):
            assert min(least.parts.values()) >= 0
            assert least.tensors <= most.tensors + 1
