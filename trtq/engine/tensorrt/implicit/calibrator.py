"""`IInt8EntropyCalibrator2` for TensorRT 8.5 to 10.x, fed through pycuda."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from trtq.engine.tensorrt import compat, cuda, remedies
from trtq.errors import BuildError, InputError, MachineError, TrtqError
from trtq.graph.signature import Shape, TensorSpec
from trtq.options import DataOptions, make_options
from trtq.options.shapes import format_shapes
from trtq.system.files import as_path
from trtq.system.progress import log

if TYPE_CHECKING:
    import onnx
    import onnx_graphsurgeon as gs

    from trtq.engine.tensorrt.implicit.batches import BatchStream, Runs
    from trtq.engine.tensorrt.implicit.calibrator_cache import CacheFile
    from trtq.engine.tensorrt.implicit.spool import SpooledRuns
    from trtq.samples.loading import Samples

_unraised: list[BaseException] = []


def _base() -> type:
    """TensorRT's class where it exists, so that importing this module never fails."""
    if not compat.is_installed("tensorrt"):
        return object
    try:
        trt, backend = compat.load("tensorrt")
    except MachineError:
        return object
    return trt.IInt8EntropyCalibrator2 if backend.has_calibrator else object


_Base = _base()


class EntropyCalibrator(_Base):  # type: ignore[misc, valid-type]
    """TensorRT's entropy calibrator for the float ONNX `model`, on any data that trtq reads.

        with trtq.EntropyCalibrator("model.onnx", "images/", cache="model.cache") as calibrator:
            config.int8_calibrator = calibrator
            plan = builder.build_serialized_network(network, config)

    `cache` is reused if it was made from this model and this data, or if `data` is None. For a
    dynamic model, `shapes` must be the opt shapes of the builder's calibration profile.

    TensorRT takes an error in a callback for the end of the data, and goes on to build a badly
    calibrated engine. Such an error is logged at once, no cache is written, and it is raised on
    leaving the `with` block or by `close()`. If neither happens, the process exits with a failure.
    """

    _batches: BatchStream | None = None
    _cache: CacheFile | None = None
    _table: bytes | None = None
    _error: BaseException | None = None
    _unserved: int | None = None  # batches; None when a cache stands in for the data

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto | gs.Graph,
        data: Any = None,
        *,
        cache: str | os.PathLike[str] | None = None,
        shapes: str | Mapping[str, Sequence[int]] | None = None,
        preprocess: str | os.PathLike[str] | None = None,
    ) -> None:
        self._start()
        from trtq.engine.tensorrt.implicit.calibrator_cache import CacheFile, table_for
        from trtq.graph.source import open_model
        from trtq.samples.loading import open_samples
        from trtq.samples.profile import with_input_names

        options = make_options(DataOptions, {"shapes": shapes, "preprocess": preprocess})
        if data is None and cache is None:
            raise InputError("the calibrator has nothing to go on. Pass data, or cache=.")
        source = open_model(model)
        options = with_input_names(options, source.inputs)
        with contextlib.ExitStack() as resources:
            samples = None
            if data is not None:
                opened = open_samples(data, source.inputs, options, model=source)
                samples = resources.enter_context(opened)
                for warning in samples.warnings:
                    log.warning("%s", warning)
            if cache is not None:
                digest = None if samples is None else samples.digest
                self._cache = CacheFile(as_path(cache, "cache"), source.digest, digest)
                if self._cache.is_usable():
                    table = table_for(self._cache.path, source, self._backend)
                    self._table = table.encode()
                    return
            assert samples is not None
            self._stream(samples, _batch_shapes(source.inputs, samples, options.shapes or {}))
            self._resources.push(resources.pop_all())

    def get_batch_size(self) -> int:
        """Networks have an explicit batch: each call fills the inputs' whole shape."""
        return 1

    def get_batch(self, names: Sequence[str]) -> list[int] | None:
        with self._keeping_errors():
            if self._error is not None or self._unserved == 0:
                self._release()
                return None
            if self._batches is None or self._unserved is None:
                raise BuildError(
                    "TensorRT asked for samples, and the calibrator is closed or has only a cache "
                    "that TensorRT did not accept. Make a new one with data."
                )
            addresses = self._batches.next_batch(names)
            self._unserved -= 1
            return addresses
        return None

    def read_calibration_cache(self) -> bytes | None:
        return self._table

    def write_calibration_cache(self, cache: Any) -> None:
        with self._keeping_errors():
            if self._error is not None or self._unserved is None:
                return
            # Python raises a pending Ctrl-C on entering a callback, before any handler of ours.
            if self._unserved:
                raise BuildError(
                    f"calibration was interrupted with {self._unserved} batches to go. Build again."
                )
            self._table = bytes(cache)  # the memory is only borrowed
            if self._cache is not None:
                self._cache.write(self._table)

    def close(self) -> None:
        """Free the buffers, and raise the error that TensorRT swallowed, if there was one."""
        try:
            self._release()
        finally:
            if any(error is self._error for error in _unraised):
                assert self._error is not None
                _unraised[:] = [error for error in _unraised if error is not self._error]
                raise self._error

    def __enter__(self) -> EntropyCalibrator:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _start(self) -> None:
        name = next(filter(compat.is_installed, compat.MODULES), None)
        if name is None:
            raise MachineError(
                "trtq.EntropyCalibrator needs TensorRT 8.5 to 10.x. To get it: "
                f"{remedies.install_calibrator(cuda.ask_driver())}"
            )
        self._backend = compat.Backend(name, compat.installed_version(name))
        compat.require_calibrator(self._backend)
        if _Base is object:
            raise MachineError(
                f"{self._backend} did not load when trtq.EntropyCalibrator was first used. "
                "Import tensorrt before it, to see why."
            )
        _Base.__init__(self)  # type: ignore[misc]
        self._resources = contextlib.ExitStack()

    def _stream(self, runs: Runs, shapes: Mapping[str, Shape]) -> None:
        from trtq.engine.tensorrt.implicit.batches import BatchStream

        self._batches = BatchStream(runs, shapes, self._backend.has_int64)
        self._unserved = len(runs)

    def _release(self) -> None:
        batches, self._batches = self._batches, None
        with self._resources:
            if batches is not None:
                batches.close()

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # TensorRT swallows Ctrl-C and SystemExit too
            if self._error is not None:
                return  # the first is the cause
            self._error = error
            _unraised.append(error)
            _fail_at_exit()
            log.error("calibration failed, and the engine being built must not be used: %r", error)
            with contextlib.suppress(TrtqError):
                self._release()


def calibrator_for_build(spool: SpooledRuns | None, table: str | None) -> EntropyCalibrator:
    """The calibrator of `build --implicit`, whose parent has read the samples or the cache."""
    calibrator = EntropyCalibrator.__new__(EntropyCalibrator)
    calibrator._start()
    if table is not None:
        calibrator._table = table.encode()
    elif spool is not None:
        calibrator._stream(spool, spool.shapes)
    return calibrator


def _batch_shapes(
    inputs: Sequence[TensorSpec], samples: Samples, given: Mapping[str, Shape]
) -> dict[str, Shape]:
    """TensorRT reads as much as its calibration profile says, whatever the buffer holds."""
    if unknown := sorted(given.keys() - samples.shapes.keys()):
        raise InputError(f"shapes= names {unknown}, and the inputs are {list(samples.shapes)}.")
    shapes = {}
    for name, seen in samples.shapes.items():
        shapes[name] = given.get(name, seen.most_common(1)[0][0])
        if other := next((shape for shape in seen if shape != shapes[name]), None):
            raise InputError(
                f"some batches of input {name!r} are {list(other)}, and TensorRT calibrates at "
                f"one shape, {list(shapes[name])}. Resize or pad the samples to it."
            )
    guessed = {s.name: shapes[s.name] for s in inputs if s.is_dynamic and s.name not in given}
    if guessed:
        log.warning(
            "the model is dynamic and shapes= was not given: the builder's calibration profile "
            "must have the opt shapes %s.",
            format_shapes(guessed),
        )
    return shapes


@functools.cache
def _fail_at_exit() -> None:
    """Keep `python build.py && deploy` from deploying. Only a direct exit sets the status now."""

    def fail() -> None:
        if _unraised:
            print(
                f"trtq: calibration failed with {_unraised[0]!r}, and TensorRT built on without "
                "it. Do not use the engine. Put the build in `with calibrator:` to get the error.",
                file=sys.stderr,
            )
            logging.shutdown()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(1)

    atexit.register(fail)
