"""Rewrites that carry out a plan."""
