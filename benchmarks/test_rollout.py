"""Generated tokens per second of each target's rollout engine."""

import pytest

from rl_recipes.estimates import benchmarks
from rl_recipes.tools.bench import process, rollout
from rl_recipes.tools.bench.results import Comparison

ROUNDS = 3


@pytest.mark.benchmark(group="rollout")
def test_rollout(benchmark, session, runnable, measuring):
    engine = benchmarks.load(runnable.framework).engine(runnable)
    if engine is None:
        session.not_measured.append((runnable, "Its rollout engine has no benchmark of its own."))
        pytest.skip("no benchmark for its engine")
    shared = runnable.hardware.kind == "cpu"
    rounds = session.rounds or ROUNDS

    with (
        measuring("rollout", engine.workload) as found,
        process.GpuPeak(runnable) as gpu,
        rollout.serve(runnable, engine) as client,
    ):
        benchmark.pedantic(client.generate, rounds=rounds)
        for _ in range(rounds * shared):
            client.generate_beside_reference()
        # A neighbour's burst can spoil a few rounds. An alarm has to survive twice as many again.
        if session.would_regress(runnable, "rollout", engine.workload, client.figures()):
            for _ in range(2 * rounds):
                client.generate_beside_reference() if shared else client.generate()
        # On a CPU the engine's own exact peak is the host's too.
        sampled = {} if shared else {"device_gib": gpu.gib, "host_gib": client.host_gib()}
        found.figures = sampled | client.figures()
        found.rounds = client.seconds
        found.method = f"{engine.name}, median of {len(client.seconds['generate'])} rounds after a warm-up"
        if shared:
            found.method += (
                f", and of {len(client.seconds['steady'])} beside the reference workload for the ratio"
            )


@pytest.mark.benchmark(group="greedy")
def test_greedy_beside_a_rival(benchmark, session, runnable, measuring):
    pair = benchmarks.load(runnable.framework).rival_engines(runnable)
    if not (session.compare and pair):
        pytest.skip("needs --compare, and an engine that has a rival")
    done = [each.result for each in session.verdicts if each.result.benchmark == "greedy"]
    if any(result.workload["model"] == runnable.model.name for result in done):
        pytest.skip("another target has compared them on this model")
    rounds = session.rounds or ROUNDS

    with (
        measuring("greedy", pair.ours.workload) as found,
        rollout.serve(runnable, pair.ours) as ours,
        rollout.serve(runnable, pair.theirs) as theirs,
    ):
        benchmark.pedantic(ours.generate, setup=theirs.generate, rounds=rounds)
        same = sum(a == b for a, b in zip(ours.responses, theirs.responses, strict=True))
        if same < len(ours.responses):
            raise ours.failure(
                f"Only {same} of {len(ours.responses)} responses are those of {pair.goal.rival}."
            )
        found.figures = ours.figures()
        found.rounds = {"ours": ours.seconds["generate"], "theirs": theirs.seconds["generate"]}
        found.comparison = Comparison.of(
            pair.goal,
            *([ours.tokens / each for each in times] for times in found.rounds.values()),
            note="The greedy tokens are the same.",
        )
        found.method = (
            f"{pair.ours.name} and {pair.goal.rival}, median of {rounds} alternate rounds after a warm-up"
        )
