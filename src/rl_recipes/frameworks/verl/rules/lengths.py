"""The longest sequence must fit every token budget and every context.

These mistakes surface only when a sample first runs to its limit, which can be hours into a run.
"""

from collections.abc import Iterator

from rl_recipes.base.problems import Problem
from rl_recipes.frameworks.verl.config import MODEL, ROLLOUT, Config
from rl_recipes.frameworks.verl.layout import Engine, Layout, Pass
from rl_recipes.frameworks.verl.rules.wording import leaf, suggest

CONTEXT = f"{ROLLOUT}.max_model_len"


def budget_holds_a_sequence(layout: Layout, config: Config, step: Pass) -> Iterator[Problem]:
    if not config[step.dynamic]:
        return
    key = config.source(step.token_budget)
    budget, split = config[key], layout.sequence_parallel(step.role)
    if budget * split < layout.sequence_tokens:
        total = f"{budget}" if split == 1 else f"{budget} × sequence parallel {split} = {budget * split}"
        yield config.problem(
            key,
            f"{_length_text(layout)}, but {leaf(key)} allows {total} in a micro-batch of {step.name}.",
            suggest({key: -(-layout.sequence_tokens // split)}),
        )


def context_holds_a_sequence(layout: Layout, config: Config) -> Iterator[Problem]:
    context = config[CONTEXT]
    if context is not None and context < layout.sequence_tokens:
        yield config.problem(
            CONTEXT,
            f"{_length_text(layout)}, but max_model_len is {context}. "
            "The engine would cut responses short, and fail on a prompt that fills it.",
            suggest({CONTEXT: layout.sequence_tokens}),
        )


def lengths_fit_model_positions(layout: Layout, config: Config) -> Iterator[Problem]:
    positions = config.get(f"{MODEL}.override_config.max_position_embeddings")
    if type(positions) is not int:
        positions = layout.shape().max_positions
    limit = f"{layout.job.model.name} has {positions} positions"
    if layout.sequence_tokens > positions:
        prompt = min(layout.prompt_tokens, positions // 2)
        sizes = {f"{ROLLOUT}.prompt_length": prompt, f"{ROLLOUT}.response_length": positions - prompt}
        changes = {config.source(key): size for key, size in sizes.items() if size < config[key]}
        yield config.problem(next(iter(changes)), f"{_length_text(layout)}, but {limit}.", suggest(changes))
    if (config[CONTEXT] or 0) > positions:
        message = f"max_model_len is {config[CONTEXT]}, but {limit}."
        yield config.problem(CONTEXT, message, suggest({CONTEXT: positions}))


def rollout_keeps_whole_prompts(layout: Layout, config: Config) -> Iterator[Problem]:
    key, admitted = f"{ROLLOUT}.prompt_length", config["data.max_prompt_length"]
    if layout.prompt_tokens < admitted:
        yield config.problem(
            key,
            f"data.max_prompt_length admits {admitted} tokens, but prompt_length keeps only the last "
            f"{layout.prompt_tokens} of a prompt.",
            suggest({key: admitted}),
            "warning",
        )


def scheduler_has_a_token_per_sequence(config: Config, engine: Engine) -> Iterator[Problem]:
    key = f"{engine.section}.max_num_batched_tokens"
    # Without chunked prefill, verl raises the budget to the whole context itself.
    is_chunked = config.get(f"{engine.section}.enable_chunked_prefill", True)
    if config.get(f"{engine.section}.name") != "vllm" or not is_chunked:
        return
    tokens, sequences = config.get(key, 8192), config.get(f"{engine.section}.max_num_seqs", 1024)
    if tokens < sequences:
        yield config.problem(
            key,
            f"vLLM decodes a token for each of max_num_seqs ({sequences}) sequences at once, "
            f"but max_num_batched_tokens is {tokens}.",
            suggest({key: sequences}),
        )


def teacher_context_holds_a_sequence(layout: Layout, config: Config, teacher: str) -> Iterator[Problem]:
    key = f"{teacher}.inference.max_model_len"
    context, needed = config.get(key), layout.sequence_tokens + 1
    if context is not None and context < needed:
        message = f"{_length_text(layout)}, and a teacher generates 1 more, but max_model_len is {context}."
        yield config.problem(key, message, suggest({key: needed}))


def _length_text(layout: Layout) -> str:
    prompt, response = (
        leaf(layout.config.source(f"{ROLLOUT}.{part}_length")) for part in ("prompt", "response")
    )
    return (
        f"A sequence can reach {prompt} {layout.prompt_tokens} + {response} {layout.response_tokens} "
        f"= {layout.sequence_tokens} tokens"
    )
