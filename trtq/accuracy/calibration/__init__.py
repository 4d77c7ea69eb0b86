"""Observations of a float model, the ranges chosen from them, and where they are kept."""
