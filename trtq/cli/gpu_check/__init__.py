"""`trtq doctor --full`: what only a GPU can show, on small models that it makes itself."""
