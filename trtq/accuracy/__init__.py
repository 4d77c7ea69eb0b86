"""Measuring a model, winning accuracy back, and holding a result to its goals."""
