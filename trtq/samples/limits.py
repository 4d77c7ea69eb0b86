"""Sizes past which samples are refused at once, before they can exhaust memory or disk."""

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 2 << 30  # one input's array in one run; TensorRT's tensors end near here too
MAX_IMAGE_PIXELS = 178_000_000  # where Pillow refuses too
MAX_TEXT_BYTES = 2 << 30  # lists and JSON, which are read whole
