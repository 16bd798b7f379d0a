# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: Tunix on JAX's CPU backend
framework: tunix
accelerator: cpu
python: "3.12"
needs: {disk_gib: 2, memory_gib: 7}

base: python:3.12-slim-bookworm@sha256:34386ef0cb081344d7ec1c103ba398e6e9f64e9ab3a1509accc92a4e24a07258
source_packages: [promise]
imports: [tunix.rl.grpo.grpo_learner]
environment:
  WANDB_MODE: disabled
