"""Number formats, and what each TensorRT takes and gets wrong, as data with its sources."""
