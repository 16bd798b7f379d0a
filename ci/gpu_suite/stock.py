"""The plugin without our log-prob head, for `VERL_USE_EXTERNAL_MODULES`."""

import importlib

from rl_trainer.verl import head_patches

head_patches.HEAD = ()
importlib.import_module("rl_trainer.verl.plugin")
