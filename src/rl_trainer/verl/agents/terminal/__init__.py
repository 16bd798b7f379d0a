"""Terminal tasks in Harbor's format, run through Harbor."""

from rl_trainer.verl.agents.terminal.rules import check
from rl_trainer.verl.agents.terminal.sandbox import Output, Sandbox
from rl_trainer.verl.agents.terminal.settings import TerminalSettings

__all__ = ["Output", "Sandbox", "TerminalSettings", "check"]
