"""A clock that favours some plans. DOUBLE_CLOCK is JSON: milliseconds added to a run, by condition.

"a" holds if the node a is quantized, "a b" if both are, and "*" if any node is. "a @1" holds only
in profile 1. DOUBLE_JITTER is a fraction that runs take more and less in turn. DOUBLE_DRIFT is
the factor by which each run, of whatever engine, scales the time of all later ones.
DOUBLE_SPELL is how many runs in a row take the same part of the jitter.
With DOUBLE_HURRY, the wall clock of a process that loads the double runs so many times as fast.
"""

import itertools
import json
import os
import time

_RUNS = itertools.count()

if _HURRY := float(os.environ.get("DOUBLE_HURRY", 0)):
    time.perf_counter = lambda: _HURRY * time.monotonic()


def favour(costs, jitter=0.0, drift=1.0, spell=1):
    os.environ["DOUBLE_CLOCK"] = json.dumps(costs)
    os.environ |= {"DOUBLE_JITTER": str(jitter), "DOUBLE_DRIFT": str(drift)}
    os.environ["DOUBLE_SPELL"] = str(spell)


def quantized_nodes(model):
    dequantized = {n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    return {node.name for node in model.graph.node if dequantized.intersection(node.input)}


class Clock:
    def __init__(self, model):
        quantized = quantized_nodes(model)
        self._facts = quantized | {"*"} if quantized else set()
        self._costs = json.loads(os.environ.get("DOUBLE_CLOCK", "{}"))
        jitter = float(os.environ.get("DOUBLE_JITTER", 0))
        spell = int(os.environ.get("DOUBLE_SPELL", 1))
        self._factors = itertools.cycle([1] * spell + [1 + jitter] * spell + [1 - jitter] * spell)
        self._drift = float(os.environ.get("DOUBLE_DRIFT", 1))

    def latency_ms(self, base_ms, profile):
        facts = self._facts | {f"@{profile}"}
        added = sum(ms for condition, ms in self._costs.items() if facts >= set(condition.split()))
        return (base_ms + added) * next(self._factors) * self._drift ** next(_RUNS)
