# yaml-language-server: $schema=../../../src/rl_recipes/formats/image.schema.json
format_version: 1
description: verl-cuda with Google's Agent Development Kit, which plays a simulated user
extends: verl-cuda@v2
imports: [google.adk.runners]
