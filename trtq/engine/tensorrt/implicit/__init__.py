"""TensorRT's own calibrator, for TensorRT 8.5 to 10.x."""
