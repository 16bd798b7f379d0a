"""verl on a CPU: a platform, a rollout engine, and agent loops that need no processes of their own."""
