"""Lists the memory settings that `recipe fit` tries, fastest first.

The order is a judgement, not a measurement. Decoding reads every weight for each token whatever the batch,
so the rollout's micro-batch matters most. Then come the mesh, and the costs of the update.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from rl_recipes.base.hardware import divisors
from rl_recipes.estimates.memory import ESTIMATE_HEADROOM, Overrides, Unmodelled
from rl_recipes.estimates.usage import GIB
from rl_recipes.frameworks.tunix import mesh, rules
from rl_recipes.frameworks.tunix.config import BATCH, GROUP, MICRO_BATCHES, RESPONSE, Config, InvalidValue
from rl_recipes.frameworks.tunix.memory import arithmetic, workload
from rl_recipes.frameworks.tunix.memory.workload import CHUNK, REMAT, Workload
from rl_recipes.jobs.job import Job

_CHUNKS = (256, 128, 64, 32, 16)
"""Never 0: unchunked, Tunix also computes the prompt's logits, which nothing uses."""

_FIXED_COST_TOKENS = 512
"""A matrix product's fixed cost, in tokens. A chip gains little from more than four times as many."""


def candidates(job: Job) -> Iterator[Overrides]:
    try:
        work, config = workload.of(job), Config(job.settings, job.image.schema)
        for problem in rules.lora_is_complete(config):
            raise InvalidValue(problem.key)
    except InvalidValue as key:
        raise Unmodelled(f"{key} is not valid.") from None
    room = work.limit_gib * GIB * (1 - ESTIMATE_HEADROOM["tpu"])
    group, chunks = config[GROUP], dict.fromkeys(min(chunk, config[RESPONSE]) for chunk in _CHUNKS)

    def fits(phase: str, trial: Workload) -> bool:
        return arithmetic.phase(phase, trial).total <= room

    # The phases are independent, so each takes the largest micro-batch that suits it.
    found = []
    for fsdp, tp in mesh.suitable(job.hardware.devices, work.shape):
        sizes = [n * group for n in reversed(divisors(config[BATCH])) if n * group % fsdp == 0]
        for train, remat, chunk in itertools.product(sizes, (False, True), chunks):
            trial = replace(work, fsdp=fsdp, tp=tp, train=train, remat=remat, chunk=chunk)
            rollout = next((n for n in sizes if fits("rollout", replace(trial, rollout=n))), None)
            logps = next(
                (n for n in sizes if n <= train and fits("log-probs", replace(trial, logps=n))), None
            )
            if rollout and logps and fits("actor update", trial):
                found.append(replace(trial, rollout=rollout, logps=logps))

    for trial in sorted(found, key=lambda each: (-each.rollout, each.tp, _update_cost(each))):
        sequences = (trial.train, trial.rollout, trial.logps)
        yield {
            mesh.FSDP: trial.fsdp,
            mesh.TP: trial.tp,
            REMAT: "DECODER" if trial.remat else "NONE",
            CHUNK: trial.chunk,
            **{key: count // group for key, count in zip(MICRO_BATCHES, sequences, strict=True)},
        }


def _update_cost(work: Workload) -> float:
    """Return the update's relative time per token, which recomputation and small matrices raise."""
    sequences = work.train / work.fsdp
    recomputation = 4 / 3 if work.remat else 1  # A backward pass costs two forward passes.
    layers = recomputation * (1 + _FIXED_COST_TOKENS / (sequences * (work.prompt + work.response)))
    head = 1 + _FIXED_COST_TOKENS / (sequences * work.chunk)
    head_share = work.shape.vocab * work.shape.hidden / work.shape.parameters
    return (1 - head_share) * layers + head_share * head
