"""What the tests of Docker images and of the Docker launcher share."""

import json

from support import real

HPARAMS = {
    "model_config": {"lora_config": {"rank": 8, "alpha": 16, "module_path": ".*(_proj|lm_head)"}},
    "batch_size": 8,
    "grpo_config": {"num_generations": 4, "beta": 0.001, "kl_loss_mode": "low_var_kl"},
    "rollout_config": {"max_prompt_length": 16, "max_tokens_to_generate": 16, "temperature": 1.0},
    "rl_training_config": {"max_steps": 30, "actor_optimizer_config": {"learning_rate": 0.003}},
}


def recipe_image(*arguments, cwd, **options):
    """Run `recipe image`, and return its first JSON answer and its progress output."""
    done = real.recipe("image", *arguments, "--json", cwd=cwd, network=True, timeout=3600, **options)
    answer = json.loads(done.stdout)
    return answer[0] if isinstance(answer, list) else answer, done.stderr
