"""Multi-turn recipes: those with settings under `environment`, and an `Environment` in their task."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from rl_recipes.base import schema
from rl_recipes.base.documents import short
from rl_recipes.base.problems import Problem, Refused, Severity, show
from rl_recipes.base.settings import Settings
from rl_recipes.frameworks.verl.config import ONLY_THE_LAST_STEP, ROLLOUT, Config
from rl_recipes.frameworks.verl.references import InvalidReference, UnknownValue
from rl_recipes.inputs.data import tasks
from rl_recipes.inputs.data.folders import TaskFolders
from rl_recipes.jobs.frameworks import Reward
from rl_recipes.jobs.job import Job
from rl_trainer.verl.agents import environment
from rl_trainer.verl.agents.terminal.settings import BUBBLEWRAP

SECTION = "environment"
LOOP = f"{ROLLOUT}.agent.default_agent_loop"
"""The runner sets it to a choice that verl's schema does not know."""

_PACKAGE = "rl_trainer.verl.agents"
_WORKERS = f"{ROLLOUT}.agent.num_workers"
_SAMPLER = "trainer.v1.sampler"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}

VARIABLES = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Harbor and ADK can import it, and it would fetch a price list.
}

# Key -> the only value that works with an environment, and why.
_REQUIRED = {
    "trainer.use_v1": (True, "Failed episodes are taken out of verl's queue, which the old trainer lacks."),
    "trainer.v1.trainer_mode": ("sync", "Episodes are played and counted one step at a time."),
    "algorithm.filter_groups.enable": (False, "verl filters groups only in its own sampler."),
    f"{_SAMPLER}.sync_refill_failed_groups": (False, "environment.max_failure_rate does that job here."),
}


def is_multi_turn(job: Job) -> bool:
    return job.recipe is not None and any(key.partition(".")[0] == SECTION for key in job.declared)


def reward(job: Job) -> Reward:
    """Return the reward that `recipe try` calls. In a run, the environment scores its own episodes."""
    return Reward(
        module=f"{_PACKAGE}.replay", kwargs=_environment_settings(Config(job.declared, job.image.schema))
    )


def secrets(job: Job) -> tuple[str, ...]:
    names = job.declared.get(f"{SECTION}.secrets")
    return tuple(filter(_is_variable_name, names)) if isinstance(names, list) else ()


def sandbox(job: Job) -> str | None:
    if not (is_multi_turn(job) and isinstance(job.data, TaskFolders)):
        return None
    return str(job.declared.get(f"{SECTION}.provider", BUBBLEWRAP))


def _is_variable_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", name))


def wiring(job: Job) -> dict[str, Any]:
    rate = f"{SECTION}.max_failure_rate"
    return {
        LOOP: "environment",
        f"{ROLLOUT}.agent.agent_loop_config_path": f"inputs/code/{_PACKAGE.replace('.', '/')}/loops.yaml",
        f"{_SAMPLER}.custom_sampler.path": f"pkg://{_PACKAGE}.sampler",
        f"{_SAMPLER}.custom_sampler.name": "Sampler",
        f"{_SAMPLER}.sampler_kwargs.max_failure_rate": (
            f"${{{rate}}}" if rate in job.declared else environment.Settings.max_failure_rate
        ),
        f"{SECTION}.workers": 1 if job.hardware.kind == "cpu" else f"${{{_WORKERS}}}",
        "reward.custom_reward_function.path": None,
    }


def default_settings(job: Job) -> dict[str, Any]:
    """Return the defaults under `environment` that the task inherits from this project's classes."""
    task = tasks.load(job.recipe.task_files) if job.recipe and is_multi_turn(job) else None
    return dict(_inherited_defaults(getattr(getattr(task, "Environment", None), "Settings", None), SECTION))


def _inherited_defaults(kind: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return
    ours = [each for base in kind.__mro__ if base.__module__.startswith(_PACKAGE) for each in fields(base)]
    for each in fields(kind):
        if is_dataclass(section := each.default_factory if each.default is MISSING else type(each.default)):
            yield from _inherited_defaults(section, f"{prefix}.{each.name}")
        elif each in ours and each.default is not MISSING:
            yield f"{prefix}.{each.name}", each.default


def check(job: Job, config: Config) -> Iterator[Problem]:
    if job.recipe is None:
        return
    try:
        task = tasks.load(job.recipe.task_files)
    except Refused:  # The check of the data reports it.
        return
    kind = getattr(task, "Environment", None)
    is_playable = isinstance(kind, type) and issubclass(kind, environment.Environment)
    if not is_multi_turn(job):
        if is_playable and not hasattr(task, "compute_score"):
            message = "The task has an Environment, and nothing is set under `environment`."
            yield job.settings.problem(SECTION, message, "Set environment.max_turns in hparams.yaml.")
        return
    if not is_playable or inspect.isabstract(kind):
        fix = f"Define Environment in task.py: a subclass of {_PACKAGE}.Environment with step and score."
        yield job.settings.problem(
            SECTION, "These settings are for an environment, and the task has none.", fix
        )
        return
    for rule in (_trainer_suits(config), _checkpoints_survive(job, config)):
        with suppress(UnknownValue):
            yield from rule
    sys.modules["task"] = task  # Annotations that are text are looked up there.
    try:
        with suppress(UnknownValue, InvalidReference):
            yield from _check_environment_settings(job, config, task.Environment, Path(str(task.__file__)))
    finally:
        del sys.modules["task"]


def _trainer_suits(config: Config) -> Iterator[Problem]:
    for key, (value, why) in _REQUIRED.items():
        if config.get(key, value) != value:
            yield config.problem(key, why, f"Set it to {show(value)}.")


def _checkpoints_survive(job: Job, config: Config) -> Iterator[Problem]:
    """Episodes cost sandboxes' or another model's time, and too many failures stop a run on purpose."""
    if config["trainer.save_freq"] >= ONLY_THE_LAST_STEP and not config["trainer.val_only"]:
        message = (
            "The run would save no checkpoint until its end, so an outage of its environment would lose all."
        )
        yield job.settings.problem(
            "trainer.save_freq", message, "Set it to the steps that you can afford to repeat."
        )
    if config[key := "trainer.resume_mode"] == "disable":
        message = "A run that is started again would ignore its checkpoints."
        yield config.problem(key, message, "Set it to auto.", "warning")


def _check_environment_settings(
    job: Job, config: Config, kind: type[environment.Environment], file: Path
) -> Iterator[Problem]:
    assert job.recipe
    tree = _environment_settings(config)
    written = Settings.of({SECTION: tree}, lambda key: job.settings.origins.get(key, "the runner"))
    keys = {"title": "The task", "properties": {SECTION: _schema(kind.Settings)}}
    if problems := schema.validate(written, keys):
        yield from problems
        return
    if not all(map(_is_variable_name, tree.get("secrets", ()))):
        key, message = f"{SECTION}.secrets", "These must be names of variables."
        problem = job.settings.problem(key, message, "Give a secret's name, never its value.")
        yield replace(problem, value=None)
    context = environment.Context(
        packages=job.image.packages,
        secrets=job.recipe.secrets,
        task_folders=job.data.folders if isinstance(job.data, TaskFolders) else (),
    )
    try:
        settings = environment.build(kind.Settings, tree)
        mistakes = [*settings.too_few("concurrency", settings.concurrency), *kind.check(settings, context)]
    except Exception as error:
        yield from tasks.failure(error, file, "Mend the environment's Settings or check.").problems
        return
    for mistake in mistakes:
        severity: Severity = "warning" if mistake.is_warning else "error"
        problem = job.settings.problem(f"{SECTION}.{mistake.key}", mistake.message, mistake.fix, severity)
        yield (
            replace(problem, key="data", value=None, origin=short(mistake.file)) if mistake.file else problem
        )
    if settings.turn_tokens > (response := config[f"{ROLLOUT}.response_length"]):
        message = f"All of an episode's turns and observations share the response's {response} tokens."
        fix = "Lower it, or raise data.max_response_length."
        yield job.settings.problem(f"{SECTION}.turn_tokens", message, fix, "warning")


def _environment_settings(config: Config) -> dict[str, Any]:
    with suppress(UnknownValue, InvalidReference):  # The framework's check reports these.
        if isinstance(tree := config.get(SECTION), dict):
            return tree
    return {}


def _schema(hint: Any) -> dict[str, Any]:
    """Build the JSON Schema of a settings class, or of the type of one field."""
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        properties = {
            each.name: _schema(hints[each.name])
            | dict(each.metadata)
            | ({} if each.default is MISSING or is_dataclass(each.default) else {"default": each.default})
            for each in fields(hint)
        }
        return {"type": "object", "additionalProperties": False, "properties": properties}
    if hint in _JSON_TYPES:
        return {"type": _JSON_TYPES[hint]}
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType) and set(arguments) <= _JSON_TYPES.keys():
        return {"type": [_JSON_TYPES[each] for each in arguments]}
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return {"type": "object"}
    if isinstance(origin, type) and issubclass(origin, Collection):
        return {"type": "array", "items": _schema(arguments[0]) if arguments else {}}
    return {}
