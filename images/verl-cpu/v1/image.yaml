# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: verl with the CPU plugin's dependencies
framework: verl
accelerator: cpu
python: "3.12"
needs: {disk_gib: 7, memory_gib: 9, shm_gib: 1}
