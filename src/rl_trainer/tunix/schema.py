"""The JSON Schema of the hyperparameters: `python -m rl_trainer.tunix.schema` prints it.

Names, types and defaults are read from the pinned libraries. The tables choose the fields that act in this
set-up (the built-in sampler, sharing one mesh and one copy of the weights with the trainer) and add ranges.
Tunix's other fields belong to other engines and learners, and would be accepted and ignored.
"""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import optax
import qwix
from tunix.common import configs
from tunix.rl import function_registry
from tunix.rl.grpo.grpo_learner import GRPOConfig
from tunix.sft import checkpoint_options
from tunix.sft.metrics_logger import MetricsLoggerOptions

from rl_trainer.tunix import Hparams

Schema = dict[str, Any]

JSON_TYPES = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
    "list": "array",
    "None": "null",
}
COUNT = {"minimum": 1}
NOT_NEGATIVE = {"minimum": 0}
POSITIVE = {"exclusiveMinimum": 0}
FRACTION = {"minimum": 0, "exclusiveMaximum": 1}
SEED = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1, "default": 0}


def fields(source: Callable[..., Any], **refinements: Schema) -> dict[str, Schema]:
    """The named parameters of an upstream class or function, each with its refinement laid over it."""
    parameters = inspect.signature(source).parameters
    return {name: _field(parameters[name]) | refinement for name, refinement in refinements.items()}


def _field(parameter: inspect.Parameter) -> Schema:
    # Some annotations name types that upstream imports only for type checkers, so they are read as text.
    annotation = parameter.annotation
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    names = re.sub(r"\[.*?\]", "", text).split(" | ")
    types = [JSON_TYPES[name] for name in names if name in JSON_TYPES]
    field: Schema = {"type": types[0] if len(types) == 1 else types}
    return field if parameter.default is parameter.empty else field | {"default": parameter.default}


def own(kind: str | list[str], default: object, description: str, **limits: Any) -> Schema:
    """A setting that no upstream config class holds."""
    return {"type": kind, "default": default, "description": description, **limits}


def section(properties: dict[str, Schema], *, optional: bool = False) -> Schema:
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if optional:
        required = [name for name, field in properties.items() if "default" not in field]
        schema |= {"type": ["object", "null"], "default": None, "required": required}
    return schema


def _model() -> Schema:
    lora = fields(qwix.LoraRule, module_path={"default": ".*(_proj|_einsum)"}, rank=COUNT, alpha=POSITIVE)
    return section(
        {
            "model_id": {"type": "string", "description": "The same as --model."},
            "dtype": own("string", "bfloat16", "Of weights and activations.", enum=["bfloat16", "float32"]),
            "remat_config": own(
                "string",
                "NONE",
                "DECODER recomputes each layer in the backward pass.",
                enum=["NONE", "DECODER"],
            ),
            "rng_seed": SEED | {"description": "Initialises the adapters."},
            "lora_config": section(lora, optional=True) | {"description": "null trains every weight."},
        }
    )


def _grpo() -> Schema:
    loss_aggregations = [
        "token-mean",
        "sequence-mean-token-mean",
        "sequence-mean-token-scale",
        "seq-mean-token-sum",
        "sequence-mean-token-sum-norm",
    ]
    estimators = sorted(set(function_registry.list_advantage_estimators()) - {"gae"})  # GAE needs a critic.
    return section(
        fields(
            GRPOConfig,
            num_generations=COUNT,
            num_iterations=COUNT,
            advantage_estimator={"enum": estimators},
            loss_algo={"enum": ["grpo", "gspo-token"]},
            loss_agg_mode={"enum": loss_aggregations},
            beta=NOT_NEGATIVE,
            kl_loss_mode={"enum": ["kl", "mse_kl", "low_var_kl"]},
            kl_clamp_value=POSITIVE,
            epsilon=POSITIVE | {"maximum": 1},
            epsilon_high=POSITIVE,
            epsilon_c={"exclusiveMinimum": 1},
        )
    )


def _rollout() -> Schema:
    return section(
        fields(
            configs.RolloutConfig,
            max_prompt_length=COUNT,
            max_tokens_to_generate=COUNT,
            kv_cache_size=COUNT
            | {"type": ["integer", "null"], "default": None, "description": "null: prompt plus response."},
            temperature=POSITIVE,
            top_p=POSITIVE | {"maximum": 1, "type": "number"},  # null is greedy: a group of equal responses.
            top_k=NOT_NEGATIVE,
            seed=SEED,
            eos_tokens={"items": {"type": "integer", "minimum": 0}, "minItems": 1},
        )
    )


def _optimizer() -> Schema:
    number = {"type": "number"}  # Optax annotates these as arrays.
    schedules = ["constant_schedule", "warmup_cosine_decay_schedule"]
    adamw = fields(
        optax.adamw,
        learning_rate=number | POSITIVE | {"maximum": 1, "default": 1e-6},
        b1=number | FRACTION,
        b2=number | FRACTION,
        eps=number | POSITIVE,
        weight_decay=number | NOT_NEGATIVE,
    )
    return section(
        adamw
        | {
            "schedule_type": own("string", schedules[0], "The rate after warm-up.", enum=schedules),
            "warmup_ratio": own("number", 0.0, "The share of the run spent rising from 0.", **FRACTION),
            "max_grad_norm": own(["number", "null"], None, "Clips the gradient's global norm.", **POSITIVE),
        }
    )


def _checkpointing() -> Schema:
    defaults = checkpoint_options.DEFAULT_CHECKPOINTING_OPTIONS
    known = {
        "save_interval_steps": own("integer", 100, "The last step is always saved too.", **COUNT),
        "max_to_keep": own("integer", defaults.preservation_policy.n, "Older ones are deleted.", **COUNT),
        "enable_async_checkpointing": own("boolean", defaults.enable_async_checkpointing, "Train meanwhile."),
        "timeout_secs": own("integer", defaults.async_options.timeout_secs, "For one save.", **COUNT),
    }
    return section({name: known[name] for name in sorted(checkpoint_options.CONFIG_OPTIONS)})


def _training() -> Schema:
    prompts = COUNT | {"description": "Prompts at once; each brings num_generations sequences."}
    return section(
        fields(
            configs.RLTrainingConfig,
            max_steps=COUNT | {"type": "integer", "default": 100},
            eval_every_n_steps=NOT_NEGATIVE | {"default": 0, "description": "0: only before and after."},
            train_micro_batch_size=prompts,
            rollout_micro_batch_size=prompts,
            compute_logps_micro_batch_size=prompts,
            compute_logps_chunk_size=NOT_NEGATIVE | {"description": "Positions whose logits exist at once."},
            max_inflight_computations=COUNT,
        )
        | {
            "actor_optimizer_config": _optimizer(),
            "checkpointing_options": _checkpointing(),
            "metrics_logging_options": section(
                fields(MetricsLoggerOptions, log_dir={"minLength": 1}, flush_every_n_steps=COUNT),
                optional=True,
            ),
        }
    )


def generate() -> Schema:
    axis = COUNT | {"type": "integer", "description": "Left out, it is derived so that every chip is used."}
    tokenizer = own(["string", "null"], None, "A folder or a hub id. null: the model's.")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Tunix GRPO"} | section(
        {
            "mesh": section({"fsdp": axis, "tp": axis}),
            "model_config": _model(),
            "tokenizer_config": section({"tokenizer_path": tokenizer}),
            "batch_size": own("integer", 8, "Prompts in one step.", **COUNT),
            "data_shuffle_seed": SEED | {"type": ["integer", "null"], "description": "null: file order."},
            "filter_overlong_prompts": own("boolean", False, "Leave them out, instead of refusing to start."),
            "reward_kwargs": own("object", {}, "Keyword arguments for the task's compute_score."),
            "grpo_config": _grpo(),
            "rollout_config": _rollout(),
            "rl_training_config": _training(),
        }
    )


def with_defaults(given: Hparams, schema: Schema | None = None) -> Hparams:
    """The hyperparameters with every key present."""
    complete = dict(given)
    for name, field in (schema or generate())["properties"].items():
        value = given.get(name, field.get("default", {} if "properties" in field else None))
        complete[name] = with_defaults(value, field) if "properties" in field and value is not None else value
    return complete


if __name__ == "__main__":
    print(json.dumps(generate(), indent=2))
