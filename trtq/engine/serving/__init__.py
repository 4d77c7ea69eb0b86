"""Handing an engine to what will run it: Triton, or Ultralytics."""
