# For actor_rollout_ref.rollout.agent.agent_loop_config_path.
- name: environment
  _target_: rl_trainer.verl.agents.loop.EnvironmentLoop
