"""The OOM gate as a pytest-benchmark suite. The figures that matter are in each result's `extra_info`."""

import pytest

from rl_recipes.estimates.memory import HEADROOM
from rl_recipes.jobs.selection import Selection
from rl_recipes.tools.bench import memory_gate


@pytest.mark.benchmark(group="memory")
@pytest.mark.parametrize("job", memory_gate.jobs(Selection()), ids=lambda job: f"{job.recipe}-{job.target}")
def test_memory(benchmark, job):
    outcome = benchmark.pedantic(memory_gate.judge, [job], rounds=1)
    assert not outcome.problems, "\n".join(map(str, outcome.problems))
    benchmark.extra_info.update(outcome.usage.to_json())
    assert outcome.usage.headroom >= HEADROOM
