"""What stands beside the runner. `recipe run` imports none of it."""
