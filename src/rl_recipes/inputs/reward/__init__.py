"""What a reward's source tells without being run.

imports   the modules that the trainer would import in order to score a response
packages  whether the target's image has them
returns   the keys that the reward function can return
"""
