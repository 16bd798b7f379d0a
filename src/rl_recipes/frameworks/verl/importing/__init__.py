"""Turns a verl command line into a recipe."""
