# yaml-language-server: $schema=../../../images/verl-cpu/v1/schema.json
data:
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 512
