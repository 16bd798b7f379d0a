"""Multi-turn RL on verl's agent loop. A task's `Environment` needs only the names here.

environment   the interface, and the settings under `environment`
conversation  turns as tokens, with the loss mask
episode       one policy against one environment
loop          that, as a verl agent loop
sampler       leaves failed episodes out of a batch, and records the rest
replay        plays written replies, for `recipe try`
user          a simulated user, played by Google's ADK
terminal      Harbor's tasks and sandboxes
"""

from rl_trainer.verl.agents.environment import Context, Environment, Mistake, Settings, setting

__all__ = ["Context", "Environment", "Mistake", "Settings", "setting"]
