"""Imported by verl in each of its processes, through `VERL_USE_EXTERNAL_MODULES`."""

import os

from rl_trainer.verl import guards, head_patches, patches, vllm_patches

patches.install(patches.EVERYWHERE + guards.GUARDS + head_patches.HEAD + vllm_patches.IN_VLLM)

if os.environ.get("VERL_PLATFORM") == "cpu":
    from rl_trainer.verl.cpu import platform

    platform.register()
    patches.install(patches.ON_CPU)
