"""The limits of Orin's DLA, from "DLA Supported Layers and Restrictions" in TensorRT's guide, and
the operator table of NVIDIA/Deep-Learning-Accelerator-SW. None was tried on a Jetson."""

from __future__ import annotations

from trtq.targets.releases import OLDEST, Span

WEAKLY_TYPED = Span(OLDEST, (10, 7))  # FP16 comes from a flag, and INT8 from a table
STRONGLY_TYPED = Span((11, 4))  # from 11.4.1

LARGEST_BATCH = 4096
LARGEST_SIZE = 8192  # of a channel axis, a height or a width
MOST_REGIONS = 16  # that one core can hold
LARGEST_KERNEL = 32  # and dilation
LARGEST_STRIDE = 8
LARGEST_POOL = 8
LARGEST_POOL_STRIDE = 16
LARGEST_POOL_PAD = 7
LARGEST_CLIP = 127
LARGEST_FACTORS = {"nearest": 32, "linear": 4}  # of a Resize
LONGEST_SOFTMAX = 1024  # unless it is the only axis
LRN_SIZES = (3, 5, 7, 9)

# With no limit but those on every tensor.
PLAIN_OPERATORS = {
    *("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs", "BatchNormalization", "Identity", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
}
