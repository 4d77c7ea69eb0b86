"""From what was asked to the graph that is written."""
