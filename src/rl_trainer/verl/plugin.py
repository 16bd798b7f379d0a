"""verl imports this in each of its processes, through `VERL_USE_EXTERNAL_MODULES`."""

from rl_trainer.verl import patches

patches.install()
