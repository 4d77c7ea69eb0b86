"""A block Hadamard rotation of a tensor's last axis, which spreads an outlier over its block.

A block is every `width / size`-th channel, so that each step works on long runs of neighbours. The
matrix is symmetric and orthonormal: it is its own inverse.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_graphsurgeon as gs

from trtq.graph.ir import constant_at, made_by, producer
from trtq.graph.signature import Array
from trtq.graph.writer import Writer

LARGEST_BLOCK = 128
_FACTOR = 16
_SIGNS = np.array([[1], [-1]], np.float32)


def block_size(width: int) -> int:
    """The largest power of two that divides `width`, up to the limit."""
    return math.gcd(width, LARGEST_BLOCK)


@functools.cache
def hadamard(size: int) -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def rotated(values: Array, axis: int, run: int | None = None) -> Array:
    """Along one axis of a matrix. With a `run`, a block is so many neighbours."""
    if run is not None:
        runs = values.reshape(-1, run, 1 if axis else values.shape[1])
        result = runs[..., 0] @ hadamard(run) if axis else hadamard(run) @ runs
        return np.asarray(result).reshape(values.shape)
    size = block_size(values.shape[axis])
    if axis:  # a few large products are several times as fast as one for each row
        return rotated(np.ascontiguousarray(values.T), 0).T
    inner = min(size, _FACTOR)  # the matrix is the Kronecker product of two small ones
    blocks = hadamard(size // inner) @ values.reshape(size // inner, -1)
    return np.asarray(hadamard(inner) @ blocks.reshape(size // inner, inner, -1)).reshape(
        values.shape
    )


def write_butterflies(write: Writer, tensor: gs.Tensor, rank: int, width: int) -> gs.Tensor:
    """The rotation times sqrt(block size). TensorRT-RTX joins this form to the pointwise kernel
    before it, where a MatMul would be a kernel of its own."""
    leading, graph = [0] * (rank - 1), write.graph
    for step in range(block_size(width).bit_length() - 1):
        pairs = write("Reshape", tensor, write.ints(*leading, 2**step, 2, width >> step + 1))
        halves = [gs.Variable(graph.fresh(f"{pairs.name}/half")) for _ in range(2)]
        graph.add_node("Split", [pairs, write.ints(1, 1)], halves, axis=rank)
        tensor = write("Add", halves[0], write("Mul", halves[1], _SIGNS))
    return write("Reshape", tensor, write.ints(*leading, width))


def is_made_by_butterflies(tensor: gs.Tensor) -> bool:
    if made_by(tensor) != "Reshape" or made_by(total := producer(tensor).inputs[0]) != "Add":
        return False
    signed = producer(total).inputs[1]
    signs = constant_at(producer(signed), 1) if made_by(signed) == "Mul" else None
    return signs is not None and np.array_equal(signs, _SIGNS)
