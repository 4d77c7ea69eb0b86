"""The search for a variant that meets the goals."""
