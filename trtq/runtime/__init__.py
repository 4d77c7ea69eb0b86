"""Running models: ONNX Runtime, and TensorRT engines through pycuda."""
