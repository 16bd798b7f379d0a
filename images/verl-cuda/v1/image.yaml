# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: verl and vLLM on CUDA 13
framework: verl
accelerator: gpu
python: "3.12"
schema_from: verl-cpu@v1
# CUDA 13 needs a driver of the 580 series or later.
needs: {disk_gib: 12, memory_gib: 16, shm_gib: 8, driver: 580}
