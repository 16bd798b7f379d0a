"""Measures speed and memory, stores the results, and gates on them."""
