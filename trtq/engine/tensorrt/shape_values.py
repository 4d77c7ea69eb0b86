"""The min, opt and max values of a shape tensor, from the builder to a loaded engine.

TensorRT 8's bindings return only as many of them as the tensor has dimensions. So there trtq also
writes them in the network's name, which the engine keeps.
"""

from __future__ import annotations

import json
import math
from typing import Any

from trtq.engine.tensorrt.compat import Backend
from trtq.graph.signature import Profile, ShapeRange

_PREFIX = "trtq shape values: "


def record_values(backend: Backend, network: Any, values: Profile) -> None:
    """`values` are those of the network's shape tensors, and hold in every profile."""
    if values and not backend.returns_shape_values:
        network.name = _PREFIX + json.dumps(values)


def read_values(backend: Backend, engine: Any, name: str, profile: int) -> ShapeRange | None:
    """None where the engine does not tell them all."""
    if backend.returns_shape_values:
        try:  # the bindings name the arguments (name, profile_index), and take them swapped
            bounds = engine.get_tensor_profile_values(profile, name)
        except TypeError:
            bounds = engine.get_tensor_profile_values(name, profile)
    elif engine.name.startswith(_PREFIX):
        bounds = json.loads(engine.name.removeprefix(_PREFIX)).get(name, [])
    else:
        bounds = engine.get_profile_shape_input(profile, name)
    count = math.prod(engine.get_tensor_shape(name))
    if [len(bound) for bound in bounds] != [count] * 3:
        return None
    return ShapeRange(*map(tuple, bounds))
