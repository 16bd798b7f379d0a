"""The checks of `recipe doctor` that need verl's environment."""
