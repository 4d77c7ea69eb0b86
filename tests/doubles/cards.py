"""Another GPU than the test driver's, whose compute capability is 8.6."""

import os

from trtq.engine.tensorrt import cuda


def install_gpu(capability):
    """For a test on the doubles, which has a process of its own."""
    name = f"Card (sm_{capability[0]}{capability[1]})"
    os.environ["DOUBLE_CAPABILITY_MAJOR"] = str(capability[0])  # for the builder, in its child
    cuda.ask_driver = lambda: cuda.Driver(gpu=name, cuda_version="13.0", capability=capability)
