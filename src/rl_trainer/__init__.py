"""The trainer side: code that runs inside a locked environment, and imports nothing from the runner."""
