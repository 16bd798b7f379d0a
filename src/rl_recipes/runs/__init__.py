"""A run, from its folder being staged to its record being closed."""
