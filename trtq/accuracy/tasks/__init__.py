"""What a model's outputs are for, and agreement in those terms."""
