"""Reads a reward's source, without running it, for what it imports and what it can return."""
