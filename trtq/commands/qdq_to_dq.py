"""`trtq qdq-to-dq`."""

from __future__ import annotations

from pathlib import Path

from trtq.graph.save import save_graph
from trtq.graph.source import open_model
from trtq.passes.lower.qdq_to_dq import fold_everywhere
from trtq.passes.normalize.load import load_as_is
from trtq.system import files


def run_qdq_to_dq(model: object, output: Path) -> int:
    source = open_model(model)
    files.check_outputs([output], source.files)
    graph = load_as_is(source)
    folded = fold_everywhere(graph)
    save_graph(graph, output, source.files)
    return folded
