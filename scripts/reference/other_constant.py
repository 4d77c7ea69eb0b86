"""Run trtq's command line with one policy constant changed, to show what its value is worth.

python other_constant.py CHANGE quantize MODEL ...        (benchmark.py --constants runs it)
"""

from __future__ import annotations

import math
import sys

from trtq.accuracy.guard import search
from trtq.accuracy.recover import smoothing
from trtq.cli.main import main

CHANGES = {
    "No stop at 35 dB": (search, "GOOD_ENOUGH_DB", math.inf),
    "No layer spared": (search, "MOST_LAYERS", 0),
    "Up to 3 layers": (search, "MOST_LAYERS", 3),
    "Up to 12 layers": (search, "MOST_LAYERS", 12),
    "1% of the MACs": (search, "MOST_MACS", 0.01),
    "6% of the MACs": (search, "MOST_MACS", 0.06),
    "One smoothing recipe": (smoothing, "_RECIPES", [smoothing._Recipe(0.5, 0, 0)]),
}

if __name__ == "__main__":
    module, name, value = CHANGES[sys.argv.pop(1)]
    if not hasattr(module, name):
        sys.exit(f"{module.__name__} has no {name} any more.")
    setattr(module, name, value)
    sys.exit(main())
