"""The signatures that the real bindings state in their docstrings."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    required: bool


def overloads(function, name):
    """The parameters, without self, of each overload of a pybind11 function."""
    found = []
    for listed in re.findall(rf"^(?:\d+\. )?{name}\((.*)\) -> ", function.__doc__ or "", re.M):
        parts = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", listed)
        found.append(
            [
                Parameter(key, kind.split(" = ")[0], " = " not in kind)
                for key, kind in parts
                if key != "self"
            ]
        )
    assert found, f"{name} states no signature"
    return found


def bind(parameters, arguments, keywords):
    """Pairs of parameter and argument, or None if the call does not fit."""
    given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False))
    if len(given) < len(arguments) or given.keys() & keywords.keys():
        return None
    given |= keywords
    if given.keys() - {parameter.name for parameter in parameters}:
        return None
    if any(parameter.required and parameter.name not in given for parameter in parameters):
        return None
    return [(p, given[p.name]) for p in parameters if p.name in given]


def accepts(function, name, arguments, keywords):
    """Whether some overload takes these values."""
    bound = (bind(parameters, arguments, keywords) for parameters in overloads(function, name))
    return any(
        all(_is_a(value, parameter.kind) for parameter, value in pairs)
        for pairs in bound
        if pairs is not None
    )


def _is_a(value, kind):
    last = re.split(r"[.:]", kind.split("[")[0])[-1]
    if last in ("int", "SupportsInt"):
        return hasattr(value, "__index__")
    if last in ("List", "list", "Sequence", "tuple", "Dims"):
        return isinstance(value, (list, tuple)) and all(hasattr(x, "__index__") for x in value)
    if last in ("buffer", "Buffer"):
        return isinstance(value, (bytes, bytearray, memoryview))
    if last in ("capsule", "CapsuleType"):
        return True
    return any(last == base.__name__ for base in type(value).__mro__)
