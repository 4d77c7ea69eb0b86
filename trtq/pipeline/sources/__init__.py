"""Where scales come from. Each source returns a plan and its provenance."""
