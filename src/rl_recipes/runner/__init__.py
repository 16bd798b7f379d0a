"""The runner, which takes a plan to a finished run: stage, start, follow, retry and resume."""
