"""What each kind of task reads from a model's outputs. A new task is one file in this folder."""
