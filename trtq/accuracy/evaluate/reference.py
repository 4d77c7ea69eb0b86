"""The results that candidates are judged against. They are computed once, and kept on disk."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtq.accuracy.calibration.collect import ADVICE
from trtq.accuracy.calibration.peaks import PeakWatch
from trtq.accuracy.evaluate.judged import JudgedTensors
from trtq.accuracy.evaluate.parts import dominant_constant, label_parts, trace_constant
from trtq.accuracy.evaluate.simulation import simulation
from trtq.graph.ir import Graph, varying_tensors
from trtq.graph.signature import Array, Feed
from trtq.ort.blame import blaming_the_model
from trtq.ort.session import Runner, Session
from trtq.samples.store import Samples
from trtq.system import files
from trtq.system.progress import track
from trtq.system.threads import in_order

_NOTHING = np.zeros(0, np.float32)


@dataclass
class Expected:
    """One run. `labels` and `constants` are by judged tensor, for those that have any."""

    values: Feed = field(default_factory=dict)
    labels: Feed = field(default_factory=dict)
    constants: Feed = field(default_factory=dict)
    run: int = 0


class Reference:
    """`graph` on `runs` of `samples`. It may be read many times, by one reader at a time.

    `parts` has the names of each assembled tensor's parts, and `peaks` the largest magnitude of
    each `watched` tensor. Raises FloatModelError.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: JudgedTensors,
        samples: Samples,
        runs: Sequence[int],
        *,
        is_quantized: bool,
        device: str,
        workers: int,
        watched: Collection[str] = (),
        label: str,
    ) -> None:
        graph, self.runs = graph.clone(), runs
        known, varying = graph.all_tensors(), varying_tensors(graph)
        outputs = [tensor.name for tensor in graph.outputs]
        self._values = list(dict.fromkeys([*tensors.judged, *tensors.forced, *outputs]))
        self.parts: dict[str, list[str]] = {}
        self._labels: dict[str, str] = {}
        self._constants: dict[str, str] = {}
        graph.outputs = [known[name] for name in self._values]
        for name in tensors.judged:
            labelled = label_parts(graph, known[name])
            if labelled is not None:
                graph.outputs.append(labelled[0])
                self._labels[name], self.parts[name] = labelled[0].name, labelled[1]
            constant = trace_constant(graph, known[name], varying)
            if constant is not None:
                graph.outputs.append(constant)
                self._constants[name] = constant.name

        watch, self.peaks = PeakWatch(graph, watched), dict[str, float]()
        with blaming_the_model(samples[runs[0]]):
            if is_quantized:
                session = simulation(graph.tidy(), device, workers, len(runs))
            else:
                session = Session(graph.tidy(), device, fuse=True, workers=workers, runs=len(runs))

        self.session: Runner | None = session  # until its user lets go of it

        def run(feed: Feed) -> tuple[list[Array], dict[str, float]]:
            with blaming_the_model(feed):
                results = session(feed)
            return self._flattened(results), watch.peaks(results)

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            results = in_order(run, samples.feeds(runs), workers)
            for arrays, peaks in track(results, label, len(runs), ADVICE):
                self._store(arrays)
                self.peaks = {n: max(peak, self.peaks.get(n, 0.0)) for n, peak in peaks.items()}
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Expected]:
        self._file.seek(0)
        for run in self.runs:
            values, labels, constants = (
                {name: np.load(self._file, allow_pickle=False) for name in names}
                for names in (self._values, self._labels, self._constants)
            )
            constants = {name: each for name, each in constants.items() if each.size}
            yield Expected(values, labels, constants, run)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _flattened(self, results: Feed) -> list[Array]:
        """In the order that `__iter__` reads."""
        values = [results[name] for name in self._values]
        arrays = [each if isinstance(each, np.ndarray) else _NOTHING for each in values]
        arrays += [results[name] for name in self._labels.values()]
        for name, traced in self._constants.items():
            constant = dominant_constant(results[name], results[traced])
            arrays.append(_NOTHING if constant is None else constant)
        return arrays

    def _store(self, arrays: list[Array]) -> None:
        try:
            for array in arrays:
                np.save(self._file, array, allow_pickle=False)
            self._file.flush()
        except OSError as error:
            raise files.write_error(Path(tempfile.gettempdir()), error) from None
