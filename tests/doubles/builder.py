"""A double of TensorRT's builder. Its plan is the ONNX model and a record of how it was asked."""

import ctypes
import json
import math
import os
import signal
import struct

import numpy as np

from tests.doubles import driver
from tests.doubles.callbacks import CalibratorCalls
from tests.doubles.checked import IS_8, VERSION, Checked, fault, real, start
from tests.doubles.network import INetworkDefinition, dimensions
from tests.doubles.plans import pack
from tests.doubles.refusals import refusal

LEAN_LIBRARY = f"libnvinfer_lean.so.{VERSION.partition('.')[0]}"


class IOptimizationProfile(Checked):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, name, *bounds):
        self._shapes[name] = [list(bound) for bound in bounds]

    def set_shape_input(self, name, *bounds):
        self._values[name] = [list(bound) for bound in bounds]


class ITimingCache(Checked):
    def __init__(self, entries):
        self._entries = set(entries)

    def combine(self, input_cache, ignore_mismatch):
        self._entries |= input_cache._entries
        return True

    def serialize(self):
        return json.dumps(sorted(self._entries)).encode()


class IBuilderConfig(Checked):
    def __init__(self):
        self._flags, self._pools = set(), {}
        self._profiles, self._capabilities = [], []
        self._calibration_profile = self._timings = None

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def can_run_on_DLA(self, layer):
        return layer.name not in os.environ.get("DOUBLE_NOT_ON_DLA", "none").split(",")

    def set_compute_capability(self, compute_capability, index):
        self._capabilities.append(compute_capability.name)
        return index < self.num_compute_capabilities

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[pool.name] = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile):
        self._calibration_profile = profile

    def create_timing_cache(self, content):
        try:
            return ITimingCache(json.loads(content or b"[]"))
        except ValueError:
            return None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return "another GPU" not in cache._entries


class Builder(Checked):
    num_DLA_cores = property(lambda self: int(os.environ.get("DOUBLE_DLA_CORES", 0)))

    def __init__(self, logger):
        assert isinstance(logger, real.ILogger)
        start(logger)
        self._logger = logger

    def create_network(self, flags=0):
        kinds = real.NetworkDefinitionCreationFlag
        if IS_8:
            assert flags == 1 << int(kinds.EXPLICIT_BATCH)
        return INetworkDefinition(not IS_8 and bool(flags & 1 << int(kinds.STRONGLY_TYPED)))

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        settings = {k: v for k, v in config.__dict__.items() if not k.startswith("_")}
        calibrator = settings.pop("int8_calibrator", None)
        if monitor := settings.pop("progress_monitor", None):
            monitor.phase_start("all", None, 2)
            monitor.step_complete("all", 0)
        if fault("crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault("hang"):
            with open(os.environ["DOUBLE_PIPE"], "w") as pipe:  # closes when this process ends
                print(os.getpid(), file=pipe, flush=True)
                signal.pause()
        if fault("refuse") or (network._strongly_typed and config._flags & {"INT8", "FP16"}):
            self._logger.log(real.ILogger.ERROR, "10: no tactic fits: insufficient workspace")
            return None
        if "VERSION_COMPATIBLE" in config._flags or fault("library"):
            try:
                ctypes.CDLL(LEAN_LIBRARY)
            except OSError as error:
                self._logger.log(real.ILogger.ERROR, f"6: Unable to load library: {error}")
                return None
        if reason := refusal(network._model):
            self._logger.log(real.ILogger.ERROR, reason)
            return None
        is_all_dla = "DLA_core" in settings and "GPU_FALLBACK" not in config._flags
        if is_all_dla and not all(map(config.can_run_on_DLA, network)):
            self._logger.log(real.ILogger.ERROR, "4: a layer is not supported on DLA")
            return None
        first, *later = config._profiles or [IOptimizationProfile()]
        record = {
            "version": VERSION,
            "strongly_typed": network._strongly_typed,
            "parser_flags": network._parser_flags,
            "flags": sorted(config._flags),
            "pools": config._pools,
            "settings": {key: getattr(value, "name", value) for key, value in settings.items()},
            "shapes": first._shapes,
            "values": first._values,
            "later_profiles": [{"shapes": p._shapes, "values": p._values} for p in later],
            "pinned": [
                layer._node.name
                for layer in network
                if layer.__dict__.get("precision") == layer._output_type == real.float32
            ],
        }
        if network._ranges:
            record["ranges"] = network._ranges
        if halves := [x.name for x in network if x.__dict__.get("precision") == real.float16]:
            record["pinned to fp16"] = halves
        if "name" in network.__dict__:
            record["name"] = network.name
        if config._capabilities:
            record["capabilities"] = config._capabilities
        if config._timings is not None:
            record["timings"] = sorted(config._timings._entries)
            config._timings._entries.update(layer._node.name for layer in network)
            if other := os.environ.get("DOUBLE_CONCURRENT_CACHE"):
                with open(other, "w") as file:
                    json.dump(["from another build"], file)
        if calibrator is not None:
            record |= _calibrate(CalibratorCalls(calibrator), network, config)
        return pack(record, network._model)


def _calibrate(calls, network, config):
    """As TensorRT does, this takes a failed get_batch for the end of the data."""
    assert calls.batch_size() == 1
    assert calls.algorithm() == int(real.CalibrationAlgoType.ENTROPY_CALIBRATION_2)
    major, minor, patch = map(int, VERSION.split(".")[:3])
    header = f"TRT-{major * (1000 if IS_8 else 10000) + minor * 100 + patch}-EntropyCalibration2\n"
    if (table := calls.read_cache()) and table.startswith(header.encode()):
        return {"table": table.decode(), "batches": []}
    shapes = {value.name: dimensions(value) for value in network._model.graph.input}
    if any(-1 in shape for shape in shapes.values()):
        shapes = {name: bounds[1] for name, bounds in config._calibration_profile._shapes.items()}
    names, batches = list(reversed(shapes)), []
    while addresses := calls.batch(names):
        sizes = (4 * math.prod(shapes[name]) for name in names)
        arrays = (np.frombuffer(b, np.float32) for b in map(driver.read_device, addresses, sizes))
        batches.append({name: array.tolist() for name, array in zip(names, arrays, strict=True)})
    table = header
    for name in names:
        largest = max((np.abs(batch[name]).max() for batch in batches), default=0)
        table += f"{name}: {struct.pack('>f', largest / 127).hex()}\n"
    calls.write_cache(table.encode())
    return {"table": table, "batches": batches}
