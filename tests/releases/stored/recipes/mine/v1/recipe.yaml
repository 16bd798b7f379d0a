# yaml-language-server: $schema=/INSTALLED/src/rl_recipes/formats/recipe.schema.json
format_version: 1
description: A copy of verl-gsm8k-ppo@v1
framework: verl
model:
  id: Qwen/Qwen2.5-0.5B-Instruct
  revision: 7ae557604adf67be50417f59c2c2f167def9a775
  shape: {family: qwen2, layers: 24, hidden: 896, intermediate: 4864, heads: 14, kv_heads: 2, head_dim: 64, vocab: 151936, tied_embeddings: true, max_positions: 32768}

data:
  hub:
    id: openai/gsm8k
    revision: 740312add88f781978c0658806c59bc2815b9866
    train: main/train-00000-of-00001.parquet
    validation: main/test-00000-of-00001.parquet
    rows: 7473
    longest_prompt_words: 195

targets:
  cpu:
    hardware: cpu
    image: verl-cpu@v1
    model:
      id: HuggingFaceTB/SmolLM2-135M-Instruct
      revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
      shape: {family: llama, layers: 30, hidden: 576, intermediate: 1536, heads: 9, kv_heads: 3, head_dim: 64, vocab: 49152, tied_embeddings: true, max_positions: 8192}
    data:
      generate: {train: 64, validation: 8}
    overrides:
      data:
        train_batch_size: 4
        max_prompt_length: 320  # Room for the longest GSM8K problem, which --data may bring.
        max_response_length: 48
        val_max_samples: 8
      actor_rollout_ref:
        model: {use_fused_kernels: false, enable_gradient_checkpointing: false}
        actor: {ppo_mini_batch_size: 4, ppo_max_token_len_per_gpu: 368}
        ref.fsdp_config.model_dtype: bf16  # As published, so nothing is lost. It still computes in float32.
      critic:
        model: {enable_gradient_checkpointing: false}
        ppo_max_token_len_per_gpu: 368
      # A model this small is rarely right. Partial credit makes its rewards differ, so the update is real.
      reward.custom_reward_function.reward_kwargs: {lenient_credit: 0.5, format_credit: 0.1, near_credit: 0.3}
      trainer: {total_training_steps: 3, val_before_train: false}

  # Their memory settings are from `recipe fit`.
  l4x1:
    hardware: l4x1
    image: verl-cuda@v1
    overrides:
      # Actor and critic keep 11 GiB of weights and Adam state on the GPU while vLLM runs.
      actor_rollout_ref.rollout.gpu_memory_utilization: 0.25
      actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 16384
      critic.ppo_max_token_len_per_gpu: 16384

  h100x1:
    hardware: h100x1
    image: verl-cuda@v1
    overrides:
      actor_rollout_ref.rollout.gpu_memory_utilization: 0.15  # It holds the whole batch at its longest.
      actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 32768
      actor_rollout_ref.model.enable_gradient_checkpointing: false
      critic.ppo_max_token_len_per_gpu: 32768
      critic.model.enable_gradient_checkpointing: false
