"""TensorRT holds all input dimensions of one name to one size, and other runtimes do not."""

from __future__ import annotations

from collections.abc import Sequence

from trtq.graph.ir import Graph
from trtq.graph.signature import Profile, shapes_at


def drop_untrue_names(graph: Graph, profiles: Sequence[Profile]) -> None:
    """Leave a name only on the dimensions that have the size of the first one so named.

    A merged decoder's first step has an empty cache, whose length is named as the text's is.
    """
    for shapes in (shapes_at(profile, end) for profile in profiles for end in range(3)):
        sizes: dict[str, int] = {}
        for tensor in (each for each in graph.inputs if each.name in shapes and each.shape):
            dims = list(tensor.shape)
            for axis, (dim, size) in enumerate(zip(dims, shapes[tensor.name], strict=True)):
                if isinstance(dim, str) and size != 1 and sizes.setdefault(dim, size) != size:
                    dims[axis] = "?"
            tensor.shape = dims
