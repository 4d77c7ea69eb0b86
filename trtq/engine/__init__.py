"""Building, inspecting and timing TensorRT engines."""
