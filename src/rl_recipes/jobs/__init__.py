"""Turns a selection into a `Job`, and defines the interface that each framework implements."""
