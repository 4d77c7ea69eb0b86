"""From the graph that is written to an engine: compiling, fallbacks, tuning and serving."""
