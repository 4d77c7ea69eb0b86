"""Calibration data from every source, checked against the model's inputs."""
