"""Passes that keep a model's function and give it one regular form."""
