# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: Tunix on JAX's CPU backend
framework: tunix
accelerator: cpu
python: "3.12"
needs: {disk_gib: 2, memory_gib: 6}
