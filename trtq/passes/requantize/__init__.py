"""Converting other tools' quantized models to what TensorRT accepts."""
