"""How many runs it takes for means, histograms and correlations to converge.

Their error falls with the number of values that each channel has seen, which is known beforehand.
Extremes never converge, so later runs are still skimmed for those.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from trtq.accuracy.calibration.padding import Padding
from trtq.graph.branches import scopes_of
from trtq.graph.ir import Graph
from trtq.graph.layers import layer_macs
from trtq.graph.signature import Shape
from trtq.ort.survey import element_count
from trtq.samples.store import Samples

# A run's values are alike. Ranges that rest on histograms alone need more runs to see the tails.
FEWEST_WITH_GRADIENTS, FEWEST_WITHOUT = 32, 128
# Of each channel that a layer reads. A matrix is wider, and its rounding needs more rows.
_VALUES_FOR_A_CONVOLUTION, _VALUES_FOR_A_MATRIX = 1500, 8192
_NEGLIGIBLE = 0.01  # of the MACs, such as a classifier's head, which sees one value in a run
_CHEAP_ELEMENTS = 3e8  # over all runs: reading so many takes a second or two


def enough_runs(
    graph: Graph,
    samples: Samples,
    shapes: Mapping[str, Shape],
    axes: Mapping[str, int | None],
    padding: Padding,
    fewest: int,
) -> int | None:
    """For the tensors in `axes`. None if every run must be read in full: a stream's first runs are
    no fair draw, a branch may be rare, and skimming cannot leave out padding."""
    if samples.stream or padding.mask or any(scopes_of(graph)[0].values()):
        return None
    macs = layer_macs(graph, shapes)
    needs = []  # of each layer: the runs, and its MACs
    for node in (node for node in graph.nodes if node.name in macs):
        tensor = node.inputs[0].name
        if (axis := axes.get(tensor)) is not None and (size := math.prod(shapes[tensor])):
            wanted = _VALUES_FOR_A_CONVOLUTION if "Conv" in node.op else _VALUES_FOR_A_MATRIX
            needs.append((wanted * shapes[tensor][axis] / size, macs[node.name]))
    negligible = _NEGLIGIBLE * sum(count for _, count in needs)
    for runs, count in sorted(needs, reverse=True):
        negligible -= count
        if negligible < 0:
            return math.ceil(max(fewest, runs, _CHEAP_ELEMENTS / element_count(shapes, axes)))
    return None
