"""`recipe doctor`: tries a job's machines with a small random model. docs/doctor.md lists the checks.

request  what the trainer side is asked to check
visit    runs `rl_trainer.doctor` in the trainer's place, through any launcher
result   what comes back, as it is printed and stored
"""
