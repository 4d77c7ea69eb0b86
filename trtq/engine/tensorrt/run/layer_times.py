"""Time by layer, from TensorRT's profiler, and the ONNX nodes that each layer stands for.

A layer here is the engine's: often several nodes fused, and sometimes none, as a conversion is. Its
time is never divided among its nodes. As with trtexec's --separateProfileRun these runs are not the
ones that give the latency, since the profiler's events slow an engine down.
"""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from trtq.engine.tensorrt.build.kernels import Kernel, kernels_from_inspector, nodes_in
from trtq.engine.tensorrt.run.execution import Execution
from trtq.engine.tensorrt.run.workloads import Workload
from trtq.errors import BuildError
from trtq.options import BenchOptions
from trtq.results import LayerTime, Timing
from trtq.system.progress import log

# What TensorRT adds to the name of a node, as in "conv [profile 1]_myl1_4".
_ADDED = re.compile(r" \[profile \d+\]|_myl\d+_\d+$")
_CONVERSION = "Reformatting CopyNode"  # its name goes on to quote the layer that it serves


def with_layer_times(
    timing: Timing, workload: Workload, known_nodes: Collection[str], options: BenchOptions
) -> Timing:
    """The profiler stays on the engine, so every latency must have been measured by now."""
    execution = workload.execution
    execution.bind(workload.random_feed(), workload.profile)
    execution.upload()
    _profile(execution, options.warm_up / 1000, 1)
    runs = _profile(execution, options.duration, options.iterations)
    if not any(runs):
        raise BuildError(
            f"TensorRT's profiler reported no layer of {execution.path}. Drop --layers."
        )
    layers = summarize(runs, _kernels(execution), known_nodes)
    return replace(timing, layers=layers, layer_iterations=len(runs))


def summarize(
    runs: Sequence[Mapping[str, float]], kernels: Sequence[Kernel], known_nodes: Collection[str]
) -> tuple[LayerTime, ...]:
    """In the order of running. A layer took no time in a run that did not report it."""
    names = dict.fromkeys(name for run in runs for name in run)
    times = {name: [run.get(name, 0.0) for run in runs] for name in names}
    medians = {name: statistics.median(each) for name, each in times.items()}
    total = sum(medians.values())
    listed: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        listed.setdefault(kernel.name, []).append(kernel)
    layers = []
    for name in names:
        own = listed.get(name, [])
        precisions = {kernel.precision for kernel in own if kernel.multiplies}
        layers.append(
            LayerTime(
                name=name,
                nodes=_nodes(name, own, known_nodes),
                precision=precisions.pop() if len(precisions) == 1 else None,
                median_ms=medians[name],
                mean_ms=statistics.fmean(times[name]),
                share=medians[name] / total if total else 0.0,
            )
        )
    return tuple(layers)


def _profile(execution: Execution, seconds: float, least_runs: int) -> list[Mapping[str, float]]:
    """Each run's milliseconds by layer. A name that is reported again, as in a loop, adds up."""
    runs: list[Mapping[str, float]] = []
    began = time.perf_counter()
    while len(runs) < least_runs or time.perf_counter() - began < seconds:
        run: dict[str, float] = {}
        for name, milliseconds in execution.run_profiled():
            run[name] = run.get(name, 0.0) + milliseconds
        runs.append(run)
    return runs


def _kernels(execution: Execution) -> list[Kernel]:
    """Empty for an engine that was built without details. Its times are good all the same."""
    try:
        return kernels_from_inspector(execution.layer_information())
    except (ValueError, RuntimeError) as error:
        log.debug("%s does not describe its layers: %s", execution.path, error)
        return []


def _nodes(name: str, kernels: Sequence[Kernel], known: Collection[str]) -> tuple[str, ...]:
    """From the metadata, or else from a name such as "a + b || c". The `known` ones come first."""
    nodes = [node for kernel in kernels for node in nodes_in(kernel.metadata, known)]
    if not nodes and not name.startswith(_CONVERSION):
        parts = f" + {_ADDED.sub('', name).replace(' || ', ' + ')} + "
        nodes = [node for node in known if f" + {node} + " in parts]
    return tuple(sorted(dict.fromkeys(nodes), key=lambda node: node not in known))
