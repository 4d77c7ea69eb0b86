"""Sizes past which samples are refused at once, before they can exhaust memory or disk."""

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 2 << 30  # one input's array in one run; TensorRT's tensors end near here too
MAX_IMAGE_PIXELS = 178_000_000  # where Pillow refuses too
MAX_TEXT_BYTES = 2 << 30  # lists, texts, labels and JSON, which are read whole

# What is longer is cut, unless a shape asks for more. Attention grows with the square of these.
DEFAULT_TOKENS = 512
DEFAULT_SECONDS = 30
MAX_SECONDS = 600
MAX_CHARACTERS_PER_TOKEN = 64  # so that a line of gigabytes is not tokenized whole

# What a compressed file may unpack to: a fixed amount, plus so much for each of its own bytes.
# Real arrays and photographs stay far below these ratios, and a file of zeros far above.
UNPACKED_BYTES = 128 << 20
UNPACKED_BYTES_PER_BYTE = 100
UNPACKED_PIXELS = 40_000_000
UNPACKED_PIXELS_PER_BYTE = 50
