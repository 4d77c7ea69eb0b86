"""Running and timing engines."""
