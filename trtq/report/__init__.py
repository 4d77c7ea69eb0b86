"""A result, for a terminal, a script or a browser."""
