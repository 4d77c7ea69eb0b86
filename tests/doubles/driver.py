"""The test-only functions of libcuda.c."""

import ctypes

library = ctypes.CDLL("libcuda.so.1")
Kernel = ctypes.CFUNCTYPE(None)
library.double_launch.argtypes = [Kernel, ctypes.c_double]
library.double_on_device.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def read_device(address, size):
    assert not size or library.double_on_device(address, size), "outside any device allocation"
    return ctypes.string_at(address, size)


def write_device(address, content):
    assert not content or library.double_on_device(address, len(content)), "outside an allocation"
    ctypes.memmove(address, content, len(content))


def is_clean():
    """Nothing is allocated, and no context is current."""
    return (library.double_live_blocks(), library.double_context_depth()) == (0, 0)
