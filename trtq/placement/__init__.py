"""Where Q/DQ goes, and whether a model's Q/DQ suits TensorRT."""
