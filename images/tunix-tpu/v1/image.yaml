# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: Tunix with libtpu
framework: tunix
accelerator: tpu
python: "3.12"
schema_from: tunix-cpu@v1
needs: {disk_gib: 3, memory_gib: 16}
