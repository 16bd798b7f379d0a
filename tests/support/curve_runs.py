"""The tiny training runs behind the reference curves: one for each algorithm path, on its shipped settings.

A run is made once in a session, so the tests that a model learns and the test of its curve share it.
"""

import json
from dataclasses import dataclass

from support import real, tiny

VALIDATION_ROWS = 16
ROLLOUTS = "rollouts.txt"
"""The task appends each response that it scores to this file, in the run's folder."""

SINGLE_TURN = f"""{tiny.TASK}

share_of_digits = compute_score


def compute_score(data_source, solution_str, ground_truth, extra_info):
    with open({ROLLOUTS!r}, "a") as file:
        file.write(f"{{extra_info['index']}} {{solution_str!r}}\\n")
    return share_of_digits(data_source, solution_str, ground_truth)
"""
MULTI_TURN = f"""from rl_trainer.verl import agents
{SINGLE_TURN}

class Environment(agents.Environment):
    actions = ""

    async def step(self, action):
        self.actions += action
        return None if "z" in action else "more" + "!" * sum(map(str.isdigit, action))

    async def score(self):
        return compute_score(None, self.actions, self.ground_truth, self.extra_info)
"""

VERL = {
    "data": {"max_prompt_length": 16, "max_response_length": 16},
    "actor_rollout_ref.model.use_fused_kernels": True,
    # The budget of tokens splits each mini-batch into several packed micro-batches.
    "actor_rollout_ref.actor": {"optim.lr": 1e-2, "use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 128},
    # The default rounds the rollout's weights to float16 on x86 alone, so it would sample other tokens.
    "actor_rollout_ref.rollout.dtype": "float32",
}
PPO = VERL | {
    "data.train_batch_size": 16,
    "algorithm.use_kl_in_reward": True,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 8,
    "actor_rollout_ref.actor.entropy_coeff": 0.001,
    "critic": {"optim.lr": 1e-3, "ppo_max_token_len_per_gpu": 128},
    "trainer": {"total_training_steps": 12, "test_freq": 12, "save_freq": 12},
    "trainer.logger": ["console", "tensorboard"],
}
GRPO = VERL | {
    "data.train_batch_size": 8,
    "algorithm.adv_estimator": "grpo",
    "actor_rollout_ref.model.lora_rank": 8,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
    "actor_rollout_ref.actor.use_kl_loss": True,
    "actor_rollout_ref.rollout.n": 4,
    "trainer": {"total_training_steps": 10, "save_freq": 10},
}
MULTI_TURN_GRPO = VERL | {
    "environment": {"max_turns": 3, "turn_tokens": 4},
    "data": {"train_batch_size": 4, "max_prompt_length": 16, "max_response_length": 48},
    "algorithm.adv_estimator": "grpo",
    "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
    "actor_rollout_ref.rollout.n": 4,
    "trainer": {"total_training_steps": 4, "save_freq": 4},
}
TUNIX_GRPO = {
    "mesh": {"fsdp": 2, "tp": 4},
    "model_config": {"lora_config": {"rank": 8, "alpha": 16}},
    "batch_size": 8,
    "grpo_config": {"num_generations": 4, "beta": 0.01, "kl_loss_mode": "low_var_kl"},
    "rollout_config": {"max_prompt_length": 16, "max_tokens_to_generate": 16, "temperature": 0.9},
    "rl_training_config": {
        "max_steps": 20,
        "train_micro_batch_size": 4,
        "compute_logps_chunk_size": 8,
        "actor_optimizer_config": {
            "learning_rate": 0.006,
            "schedule_type": "warmup_cosine_decay_schedule",
            "warmup_ratio": 0.1,
            "max_grad_norm": 0.1,
        },
        "checkpointing_options": {"save_interval_steps": 4},
    },
}


@dataclass(frozen=True, kw_only=True)
class TinyRecipe:
    hparams: dict
    model: dict
    """Arguments of `tiny.write_model`."""
    responses_per_step: int
    task: str = SINGLE_TURN


RECIPES = {
    "verl/ppo": TinyRecipe(hparams=PPO, model={"kv_heads": 2}, responses_per_step=16),
    "verl/grpo": TinyRecipe(hparams=GRPO, model={"kv_heads": 2, "gain": 8}, responses_per_step=32),
    "verl/grpo-multi-turn": TinyRecipe(
        hparams=MULTI_TURN_GRPO, model={"kv_heads": 2}, responses_per_step=16, task=MULTI_TURN
    ),
    "tunix/grpo": TinyRecipe(hparams=TUNIX_GRPO, model={"gain": 8}, responses_per_step=32),
}


def write_recipe(repository, path):
    """Write the recipe `tiny` and its model for an algorithm path, and return the repository."""
    recipe, framework = RECIPES[path], path.partition("/")[0]
    model = tiny.write_model(repository / "model", **recipe.model)
    if recipe.task == MULTI_TURN:
        _end_assistant_turns(model)
    data = {"generate": {"train": 1024, "validation": VALIDATION_ROWS}}
    tiny.write_recipe(repository, framework, recipe.hparams, task=recipe.task, data=data)
    return repository


_finished_runs = {}


def train(tmp_path_factory, path, *overrides):
    """Run the path's recipe with the real trainer and no network, and return the run's folder."""
    if (path, overrides) not in _finished_runs:
        real.python_of(f"{path.partition('/')[0]}-cpu@v1")
        repository = write_recipe(tmp_path_factory.mktemp("repository"), path)
        real.recipe("tiny", "--output", "run", *overrides, cwd=repository)
        _finished_runs[path, overrides] = repository / "run"
    return _finished_runs[path, overrides]


def rollouts(run, path):
    """Return each training step's responses with their rows' numbers, in no particular order."""
    lines = (run / ROLLOUTS).read_text().splitlines()[VALIDATION_ROWS:]
    size = RECIPES[path].responses_per_step
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def _end_assistant_turns(model):
    file = model / "tokenizer_config.json"
    turn = "{{ m.content }}{{ '</s>' if m.role == 'assistant' else ':' }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": template}))
