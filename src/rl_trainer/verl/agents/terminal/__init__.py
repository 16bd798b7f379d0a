"""Terminal tasks in Harbor's format, run through Harbor.

settings    the keys under `environment`
rules       what `recipe check` asks of the tasks and the provider, without Harbor
sandbox     one task on one provider: start, run, verify, stop
bubblewrap  Harbor's interface to a provider, over a jail
jail        the namespaces and limits
"""

from rl_trainer.verl.agents.terminal.rules import check
from rl_trainer.verl.agents.terminal.sandbox import Output, Sandbox
from rl_trainer.verl.agents.terminal.settings import TerminalSettings

__all__ = ["Output", "Sandbox", "TerminalSettings", "check"]
