"""The plugin without our log-prob head, for `VERL_USE_EXTERNAL_MODULES`."""

from rl_trainer.verl import patches
from rl_trainer.verl.patches import models

patches.install(without=[models.use_chunked_head, models.take_log_probs_in_blocks])
