"""Loading, editing and saving graphs. GraphSurgeon's defects stay in here."""
