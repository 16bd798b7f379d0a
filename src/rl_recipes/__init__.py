"""Versioned, checked recipes for RL post-training: the host side, which imports no training library."""
