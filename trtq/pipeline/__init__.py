"""The stages, composed into what each command does."""
