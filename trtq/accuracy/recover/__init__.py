"""Winning back accuracy at no cost at run time."""
