"""Passes over a graph: normalize it, repair its Q/DQ, lower a plan, and check the result."""
