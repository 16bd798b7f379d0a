"""Multi-turn RL on verl's agent loop. A task's `Environment` needs only the names here."""

from rl_trainer.verl.agents.environment import Context, Environment, Mistake, Settings, setting

__all__ = ["Context", "Environment", "Mistake", "Settings", "setting"]
