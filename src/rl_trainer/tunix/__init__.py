"""Runs Tunix's GRPOLearner in a run folder: `python -m rl_trainer.tunix key=JSON ...`."""

from typing import Any

Hparams = dict[str, Any]


class ConfigurationError(Exception):
    """The settings, model or data cannot be trained. The message gives the cause and the fix."""
