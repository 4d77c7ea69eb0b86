"""Rewrites that keep a float model's function and give it one regular form."""
