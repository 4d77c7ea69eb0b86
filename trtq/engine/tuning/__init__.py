"""`build --tune`: build a few variants, time them side by side, and keep the fastest."""
