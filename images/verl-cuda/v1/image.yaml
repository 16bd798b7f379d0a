# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: verl and vLLM on CUDA 13
framework: verl
accelerator: gpu
python: "3.12"
schema_from: verl-cpu@v1
# CUDA 13 needs a driver of the 580 series or later.
needs: {disk_gib: 12, memory_gib: 16, shm_gib: 8, driver: 580}

# The lock brings CUDA's libraries as wheels and the container runtime brings the driver, so a CUDA base would
# only add a second copy.
base: python:3.12-slim-bookworm@sha256:34386ef0cb081344d7ec1c103ba398e6e9f64e9ab3a1509accc92a4e24a07258
system:
  snapshot: 20261201T000000Z
  packages: [g++, gcc, libc6-dev]  # Triton and torch.compile build their launchers at run time.
source_packages: [antlr4-python3-runtime]
imports: [verl.trainer.main_ppo, vllm]
environment:
  NVIDIA_DRIVER_CAPABILITIES: compute,utility
  LD_LIBRARY_PATH: /usr/local/nvidia/lib64  # Where GKE mounts the driver.
  RAY_USAGE_STATS_ENABLED: "0"
  VLLM_NO_USAGE_STATS: "1"
  VLLM_USE_FLASHINFER_SAMPLER: "0"  # It compiles itself on first use, with a CUDA toolkit that is not here.
