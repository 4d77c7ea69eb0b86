"""--feedback: outputs that are the next run's inputs, and the signs of a model that has some."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec

# What exporters call the two ends of a state, and the words that only join them to its name.
_NEXT = {"present", "new", "next", "out", "output", "n", "updated", "final"}
_PREVIOUS = {"past", "prev", "previous", "old", "in", "input", "initial", "init"}
_FILLER = {"key_values", "cache", "cached"}
_STATES = {"h", "c", "hidden", "cell", "state", "states", "key", "value", "memory"}


class Stream(NamedTuple):
    """`pairs` gives the input that each output feeds. `fed` has, for each run, the inputs that the
    run before it feeds: none where a stream begins."""

    pairs: Mapping[str, str]
    fed: Sequence[frozenset[str]]


def pair_up(
    patterns: Sequence[str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, str]:
    """Each pattern is OUT=IN. What a `*` matches in OUT stands for the same `*` in IN."""
    specs, pairs = {spec.name: spec for spec in inputs}, {}
    for pattern in patterns:
        left, _, right = pattern.partition("=")
        if left.count("*") != right.count("*"):
            raise InputError(f"--feedback {pattern!r} needs as many * on each side.")
        regex = re.compile("(.*)".join(map(re.escape, left.split("*"))), re.DOTALL)
        matches = [(spec, match) for spec in outputs if (match := regex.fullmatch(spec.name))]
        if not matches:
            raise InputError(f"--feedback {pattern!r}: {_lacks('output', left, outputs)}")
        for output, match in matches:
            parts = zip(right.split("*"), (*match.groups(), ""), strict=True)
            name = "".join(text + filled for text, filled in parts)
            if name not in specs:
                raise InputError(f"--feedback {pattern!r}: {_lacks('input', name, inputs)}")
            if not _could_feed(output, specs[name]):
                raise InputError(
                    f"--feedback {pattern!r}: {output.name!r} is {output}, which cannot feed "
                    f"{name!r}, as that is {specs[name]}."
                )
            pairs[output.name] = name
    if len(set(pairs.values())) < len(pairs):
        raise InputError("--feedback feeds one input from two outputs. Drop one.")
    return pairs


def likely_pairs(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Outputs that are named as an input's next value is: `present.0.key`, `hn`, `state_out`."""
    if len(inputs) < 2 or len(outputs) < 2:
        return {}
    pairs = {}
    for output in outputs:
        for spec in inputs:
            stem, before = _stem(output.name, _NEXT), _stem(spec.name, _PREVIOUS)
            is_named_alike = bool(stem) and before in (stem, [*stem, "0"])  # `h0` and `hn`
            if is_named_alike and _could_feed(output, spec) and _is_a_state(output.name, stem):
                pairs[output.name] = spec.name
    return pairs


def as_flags(pairs: Mapping[str, str]) -> str:
    """With a glob, where all pairs differ only in how their names begin."""
    patterns = set()
    for output, name in pairs.items():
        common = len(max(_suffixes(output) & _suffixes(name), key=len))
        patterns.add(f"'{output[: len(output) - common]}*={name[: len(name) - common]}*'")
    if len(patterns) > 1 or len(pairs) == 1:
        patterns = {f"{output}={name}" for output, name in pairs.items()}
    shown = [f"--feedback {pattern}" for pattern in sorted(patterns)]
    return " ".join(shown[:4]) + (" and so on" if len(shown) > 4 else "")


def _suffixes(name: str) -> set[str]:
    return {name[start:] for start in range(1, len(name) + 1)}


def _stem(name: str, marks: set[str]) -> list[str]:
    words = re.findall(r"key_values|[A-Z]?[a-z]+|[A-Z]+|\d+", name)
    if re.fullmatch("[hc]n", name):
        words = list(name)
    elif re.fullmatch(r"r\d[io]", name):  # a recurrent input or output, as video matting has them
        return ["state", name[1]]
    words = [word.lower() for word in words if word.lower() not in _FILLER]
    if words and words[0] in marks:
        return words[1:]
    return words[:-1] if words and words[-1] in marks else words


def _is_a_state(name: str, stem: Sequence[str]) -> bool:
    """`image_in` and `image_out` alone say nothing of the kind."""
    telling = "present|new|next|updated|cache"
    return bool(_STATES.intersection(stem) or re.search(telling, name, re.IGNORECASE))


def _could_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    if ("float" in output.dtype.name) != ("float" in spec.dtype.name):
        return False
    if output.shape is None or spec.shape is None:
        return True
    return len(output.shape) == len(spec.shape) and all(
        a == b or isinstance(a, str) or isinstance(b, str)
        for a, b in zip(output.shape, spec.shape, strict=True)
    )


def _lacks(kind: str, name: str, specs: Sequence[TensorSpec]) -> str:
    names = [spec.name for spec in specs]
    more = ", ..." if len(names) > 8 else ""
    return f"the model has no {kind} {name!r}. It has {', '.join(names[:8])}{more}."
