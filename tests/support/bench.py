"""Made-up benchmark results, and an engine for the stand-in trainer's environment."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from rl_recipes.tools.bench.results import Result

# It takes the place of both CPU engines. The variable ENGINE holds Python that it runs in each round.
ENGINE = """\
import os, sys, types
from rl_trainer.bench import BaseEngine

class Engine(BaseEngine):
    def __init__(self, batch, options):
        self.rows = batch.rows(lambda messages: messages[-1]["content"], len)
        self.length = batch.response_tokens

    def generate(self):
        responses = [[7] * self.length for _ in self.rows]
        exec(os.environ.get("ENGINE", ""))
        return responses

    def reference(self):
        pass

class Stock(Engine):
    pass

for name, engine in [("rl_trainer.bench.cpu", Engine), ("rl_trainer.bench.stock", Stock)]:
    sys.modules[name] = types.SimpleNamespace(Engine=engine)
"""


def install_engine(repository):
    (environment,) = (repository / "cache/envs").iterdir()
    (environment / "stand_in_engine.py").write_text(ENGINE)
    hook = "import sys\nif sys.orig_argv[-1] == 'rl_trainer.bench':\n    import stand_in_engine\n"
    (environment / "sitecustomize.py").write_text(hook)


def result(index=0, *, hardware="cpu", figures=None, **fields):
    made = Result(
        benchmark="rollout",
        recipe="verl-gsm8k-ppo@v1",
        target=hardware,
        time=(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=index)).isoformat(),
        commit=f"{index:07x}{'0' * 33}",
        fingerprint="f" * 64,
        machine="a made-up machine",
        versions={"python": "3.12"},
        workload={"hardware": hardware, "model": "made-up", "prompts": 4},
        method="made up for a test",
        figures={"tokens_per_s": 100, "relative": 50, "device_gib": 1, "host_gib": 2} | (figures or {}),
    )
    return replace(made, **fields)


def many(count):
    """Ten series, in which every 97th result is slow and every 211th ran out of memory."""
    noise = random.Random(0)
    for index in range(count):
        speed = noise.uniform(0.98, 1.02) * (0.6 if index % 97 == 96 else 1)
        made = result(index, figures={"tokens_per_s": 100 * speed, "relative": 50 * speed})
        made = replace(made, machine=f"made-up machine {index % 10}")
        yield replace(made, figures={}, failure="host-oom: made up") if index % 211 == 210 else made
