# yaml-language-server: $schema=../../../images/tunix-cpu/v1/schema.json
# The adapters, sampling, loss weights and optimizer follow Tunix's own GSM8K example.
model_config:
  remat_config: DECODER
  lora_config: {rank: 64, alpha: 64}

batch_size: 8

# A right answer after "####" scores 1. Short of that, the number or the format alone earns a little.
reward_kwargs: {lenient_credit: 0.2, format_credit: 0.1}

grpo_config:
  num_generations: 4
  beta: 0.08
  # The gradient of Tunix's default, the plain log-ratio, averages to 0, so beta would add only noise.
  kl_loss_mode: low_var_kl
  epsilon: 0.2

rollout_config:
  max_prompt_length: 288  # Every problem is kept. With SmolLM2's tokenizer, the longest has 268 tokens.
  max_tokens_to_generate: 768
  temperature: 0.9
  top_k: 50

rl_training_config:
  max_steps: 930  # About one pass over the training set.
  eval_every_n_steps: 310
  # Gemma's float32 logits take 1 MiB per token, more than everything else in a step.
  compute_logps_chunk_size: 128
  actor_optimizer_config:
    learning_rate: 3.0e-6
    schedule_type: warmup_cosine_decay_schedule
    warmup_ratio: 0.1
    b2: 0.99
    weight_decay: 0.1
    max_grad_norm: 0.1
  checkpointing_options:
    save_interval_steps: 50
