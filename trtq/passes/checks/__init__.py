"""What TensorRT would mishandle in a quantized model."""
