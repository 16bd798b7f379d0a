"""verl's PPO trainer, as `rl_recipes.jobs.frameworks.Framework` describes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rl_recipes.base import schema
from rl_recipes.base.overrides import Override
from rl_recipes.base.problems import Problem, Refused, show
from rl_recipes.base.settings import Settings
from rl_recipes.estimates.usage import ADAM_MOMENTS, BFLOAT16, FLOAT32
from rl_recipes.frameworks.verl import (
    agents,
    builtin_scorers,
    config,
    paths,
    rules,
    runner_defaults,
    shadowed_keys,
)
from rl_recipes.frameworks.verl.config import ACTOR, CRITIC, MODEL, OTHER_ENGINES, REF, Config
from rl_recipes.frameworks.verl.layout import TRAIN_BATCH, Layout
from rl_recipes.frameworks.verl.references import UnknownValue
from rl_recipes.inputs.data.examples import Examples
from rl_recipes.jobs.frameworks import DataLimits
from rl_recipes.jobs.job import Job

DATA_KEYS = paths.DATA_KEYS
INERT_SETTINGS = runner_defaults.INERT_SETTINGS
MODEL_KEY = f"{MODEL}.path"
REWARD_KEY = paths.REWARD_KEY
REWARD_KWARGS = "*.reward_kwargs*"
REWARD_SECTIONS = (paths.REWARD, "reward.reward_kwargs")
SAVE_KEY = paths.SAVE_KEY
TESTED_VERSIONS = {"verl": ("0.9.1",), "vllm": ("0.24.0",)}
UNDECLARED_IMPORTS = builtin_scorers.UNDECLARED_IMPORTS
VARIABLE_REFERENCE = "${oc.env:NAME}"

configured_io = paths.configured_io
environment = runner_defaults.environment
sandbox = agents.sandbox


def machine_settings(job: Job) -> dict[str, Any]:
    if job.recipe is None:
        return {}  # a bare command line is judged as verl would run it
    defaults = runner_defaults.machine_settings(job)
    return defaults | shadowed_keys.links(job, defaults)


def derived(job: Job) -> dict[str, Any]:
    return {"trainer.n_gpus_per_node": job.hardware.per_node, "trainer.nnodes": job.hardware.nodes}


def effective(job: Job) -> Config:
    """Return the value that verl will use for every key, its defaults included."""
    return _load(job)[0]


def check(job: Job) -> list[Problem]:
    values, problems = _load(job)
    problems += [*_unspellable_keys(job), *_overwritten_keys(job), *agents.check(job, values)]
    return [*problems, *rules.check(Layout(job, values))]


def check_rows(job: Job, rows: Examples) -> list[Problem]:
    return builtin_scorers.check(Layout(job, effective(job)), rows)


def data_limits(job: Job) -> DataLimits | None:
    values = effective(job)
    try:
        most = values["data.train_max_samples"]
        return DataLimits(
            prompt_key="data.max_prompt_length",
            prompt_tokens=values["data.max_prompt_length"],
            batch_key=TRAIN_BATCH,
            batch_rows=values[TRAIN_BATCH],
            drops_long_prompts=values["data.filter_overlong_prompts"],
            drop_setting="data.filter_overlong_prompts=true",
            max_rows=most if most > 0 else None,
            steps=values["trainer.total_training_steps"],
            epochs=values["trainer.total_epochs"],
            epochs_key="trainer.total_epochs",
        )
    except UnknownValue:
        return None


def saved_bytes_per_weight(job: Job) -> float:
    """Count each trained model's weights, frozen ones too, and Adam's moments of those that train."""
    values, total = effective(job), 0
    with suppress(UnknownValue):  # Another engine's keys are not known.
        for update in () if values["trainer.val_only"] else Layout(job, values).updates():
            role = update.role
            saved = values[f"{role.section}.checkpoint.save_contents"]
            has_lora = values[f"{role.model}.lora_rank"] > 0
            weights = "model" in saved and not (
                has_lora and values.get(f"{role.section}.checkpoint.save_lora_only")
            )
            moments = ADAM_MOMENTS * ("optimizer" in saved and not has_lora)
            size = FLOAT32 if values[f"{role.engine}.model_dtype"] in ("fp32", "float32") else BFLOAT16
            total += size * (weights + moments)
    return total


def algorithm_path(job: Job) -> str:
    estimator = str(job.settings.get("algorithm.adv_estimator", "gae"))
    algorithm = "ppo" if estimator == "gae" else estimator
    return f"{algorithm}-multi-turn" if agents.is_multi_turn(job) else algorithm


def trainer_settings(job: Job) -> dict[str, Any]:
    """verl's own defaults are left out, since the image's lock fixes them."""
    return {**agents.default_settings(job), **_final_settings(job)}


def command(job: Job) -> list[str]:
    overrides = (
        Override(key, value, "+" if schema.is_added(job.image.schema, key) else "")
        for key, value in _final_settings(job).items()
    )
    return ["python", "-m", "verl.trainer.main_ppo", *map(str, overrides), runner_defaults.NO_SECOND_LOG]


def _final_settings(job: Job) -> Settings:
    if job.recipe is None:
        return job.settings
    return job.settings | Settings.of(runner_defaults.wiring(job) | paths.wiring(job), "the runner")


def _load(job: Job) -> tuple[Config, list[Problem]]:
    engine = job.settings.get("model_engine")
    if str(engine) not in OTHER_ENGINES:
        return config.load(
            _final_settings(job), job.image.schema, trusted=[agents.LOOP] if agents.is_multi_turn(job) else []
        )
    # Another engine replaces these sections with its own, which the schema does not describe.
    sections = (ACTOR, REF, CRITIC)
    values, problems = config.load(_final_settings(job), job.image.schema, unchecked=sections)
    message = f"Only FSDP is checked in full. With {engine}, nothing under {', '.join(sections)} was checked."
    fix = "Compare those settings with verl's documentation."
    return values, [*problems, job.settings.problem("model_engine", message, fix, "warning")]


def _unspellable_keys(job: Job) -> Iterator[Problem]:
    """YAML can hold keys that Hydra's command line cannot, which matters in free-form mappings."""
    for key, value in job.settings.items():
        try:
            str(Override(key, value))
        except Refused as refused:
            if schema.allows(job.image.schema, key):
                yield job.settings.problem(key, refused.problems[0].message, refused.problems[0].fix)


def _overwritten_keys(job: Job) -> Iterator[Problem]:
    for key, value in runner_defaults.wiring(job).items() if job.recipe else ():
        if key not in (MODEL_KEY, *paths.CARRIED_KEYS) and job.declared.get(key, value) != value:
            message = f"The runner sets {key} to {show(value)}, so this value would be lost."
            yield job.declared.problem(key, message, "Remove it.")
