# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: Tunix with libtpu
framework: tunix
accelerator: tpu
python: "3.12"
schema_from: tunix-cpu@v1
needs: {disk_gib: 3, memory_gib: 16}

base: python:3.12-slim-bookworm@sha256:34386ef0cb081344d7ec1c103ba398e6e9f64e9ab3a1509accc92a4e24a07258
source_packages: [promise]
imports: [tunix.rl.grpo.grpo_learner, libtpu]
environment:
  TPU_SKIP_MDS_QUERY: "1"
  WANDB_MODE: disabled
