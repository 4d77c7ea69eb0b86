"""What the commands return. Field names are the keys of the JSON report."""

from __future__ import annotations

import builtins
import enum
from dataclasses import dataclass, field

from trtq.graph.interface import Interface
from trtq.graph.signature import Declared, Profile
from trtq.version import __version__

REPORT_FORMAT = 1
FLOAT_PRECISIONS = ("fp16", "fp32")  # any other precision of a layer or an engine is quantized
_NODES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Where the scales came from: `model`, `data`, `table`, `cache` or `synthetic`."""

    source: str
    data: str | None = None  # the data or table; for `cache`, the data behind the entry
    samples: int | None = None
    converged_on: int | None = None  # of those, if the others gave only their extremes
    method: str | None = None
    preprocessing: str | None = None  # for files: what was applied, and the resulting range
    preprocessed: str = "images"  # what that made the inputs of: images, text or sound
    format: str = "int8"  # as asked, as `fp8` or `fp8+int8`; for `model`, what its layers have
    cache_entry: str | None = None  # the entry that was read or written
    cache_entry_bytes: int | None = None  # if this run kept one
    recovery: tuple[str, ...] = ()  # what was done to win accuracy, or to convert the model


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul. A precision is a format, `fp16` or `fp32`."""

    name: str
    op: str
    module: str | None = None  # its path in PyTorch, where the exporter recorded it
    precision: str
    activation_scale: str | None = None  # `static` or `per_token`, if its input is quantized
    rotated: bool = False  # its input is
    reason: str
    compiled: str | None = None
    macs: int | None = None
    sqnr_db: float | None = None  # of the outputs, were this the only quantized layer
    spared: bool = False  # moved to float for accuracy; --include takes it back


@dataclass(frozen=True, kw_only=True)
class OutputAccuracy:
    """One output, or the part of one, or the inner tensor that an output is judged at."""

    name: str
    sqnr_db: float
    cosine: float
    max_error: float
    top1_agreement: float | None = None  # where the tensor is plainly one of class scores
    part_of: str | None = None  # the tensor, if this is one of its parts


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """With the float model, in the task's own terms and with no labels."""

    kind: str  # `top1`, `boxes`, `mask`, `cosine`, or `custom` for the user's own
    value: float  # 0 to 1
    count: int = 0  # of the rows, detections, regions or vectors compared
    standard_error: float = 0.0
    text: str = ""  # the same in words


@dataclass(frozen=True, kw_only=True)
class TaskScore:
    """The task's own metric for both models, against labels or a text's next tokens."""

    name: str  # `top1`, `mAP` or `perplexity`
    float: builtins.float
    quantized: builtins.float
    count: int  # of the samples or tokens
    standard_error: builtins.float = 0.0  # of `quantized`
    error_of_change: builtins.float = 0.0  # of the difference, which is on the same samples


@dataclass(frozen=True, kw_only=True)
class Picture:
    title: str
    jpeg: bytes


@dataclass(frozen=True, kw_only=True)
class Change:
    """An answer of the float model, and of the quantized one."""

    place: str  # for a language model, the text before it
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Example:
    """One of the worst samples, for the HTML report alone."""

    name: str = ""
    sqnr_db: float = 0.0
    pictures: tuple[Picture, ...] = ()
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    sqnr_db: float | None = None  # of the worst of `readouts`, capped at 200
    measured_with: str | None = None  # `simulation`, `engine` or `cache`
    samples: int | None = None
    held_out: bool | None = None  # False: measured on samples that the scales were fitted to
    reference: str = "float model"  # or "original quantized model"
    min_sqnr_db: float | None = None  # the guard's floor on `sqnr_low_db`
    metric: float | None = None
    float_metric: float | None = None
    outputs: tuple[OutputAccuracy, ...] = ()  # as they are
    sqnr_low_db: float | None = None  # what fresh data should reach nine times in ten
    worst_sample_db: float | None = None
    worst_sample: str | None = None  # its file, or its index in one
    agreement: Agreement | None = None
    streamed: bool = False  # with --feedback: each model was fed its own state
    table_sqnr_db: float | None = None  # with --export-table: what the table alone gives
    readout: str | None = None  # what was judged, in a few words
    readouts: tuple[OutputAccuracy, ...] = ()  # each thing that the task reads
    kl: float | None = None  # of class scores: the mean divergence from the float model's
    task: TaskScore | None = None

    @property
    def low_db(self) -> float | None:
        """The figure that the floor is on."""
        return self.sqnr_db if self.sqnr_low_db is None else self.sqnr_low_db


@dataclass(frozen=True, kw_only=True)
class Range:
    """An activation's clipping point, with a histogram of its magnitudes for drawing."""

    tensor: str
    clip: float
    largest: float
    counts: tuple[int, ...] = ()  # equal bins from 0 to `largest`


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """What `build` changed because TensorRT refused the usual model, or ran layers of it in
    float."""

    qdq_weights: bool = False
    fp32_scales: bool = False
    float_nodes: tuple[str, ...] = ()
    overruled: bool = False  # the usual model builds, with layers in float that it quantizes

    @property
    def cause(self) -> str:
        if self.overruled:
            return "runs quantized layers of the usual model in float"
        return "refused the usual model"

    def __str__(self) -> str:
        changes = []
        if self.qdq_weights:
            changes.append("Q+DQ weights")
        if self.fp32_scales:
            changes.append("FP32 scales")
        if self.float_nodes:
            more = len(self.float_nodes) - _NODES_SHOWN
            names = ", ".join(self.float_nodes[:_NODES_SHOWN])
            changes.append(f"{names} and {more} more in float" if more > 0 else f"{names} in float")
        return " and ".join(changes) or "the usual form"


@dataclass(frozen=True, kw_only=True)
class EngineTensor:
    """An input or an output, as TensorRT parsed it."""

    name: str
    is_input: bool
    dtype: str  # NumPy's name
    shape: tuple[int | None, ...] | None  # None for a size, or a rank, that is open
    is_shape_tensor: bool = False  # its values are sizes


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    backend: str  # `tensorrt` or `rtx`
    version: str
    gpu: str | None = None
    precision: str = "int8"  # a format, `fp16` or `fp32`: as asked, or as --tune chose
    int8_mac_share: float | None = None
    mac_share: dict[str, float] | None = None  # of each quantized format that does any work
    compute_capabilities: tuple[str, ...] = ()  # that TensorRT-RTX was told to build for, as "8.9"
    cards: str | None = None  # the GPUs that run it, where that is not simply the one it names
    reformatted: tuple[str, ...] = ()  # layers that the compiler put a format conversion next to
    warnings: tuple[str, ...] = ()  # the builder's own, which the report's include
    tensors: tuple[EngineTensor, ...] = ()

    @property
    def shares(self) -> dict[str, float] | None:
        """`mac_share`, also of a report from before there was one."""
        if self.mac_share is not None or self.int8_mac_share is None:
            return self.mac_share
        return {"int8": self.int8_mac_share} if self.int8_mac_share else {}


@dataclass(frozen=True, kw_only=True)
class LayerTime:
    """One layer of an engine, as TensorRT's profiler measured it."""

    name: str  # TensorRT's
    nodes: tuple[str, ...] = ()  # the ONNX nodes fused into it, as far as the engine tells
    precision: str | None = None  # of its convolution or matrix product, if it has one
    median_ms: float
    mean_ms: float
    share: float  # of the sum of all layers' medians


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Measured on a GPU. The percentiles and the throughput leave out transfers."""

    engine: str
    gpu: str
    median_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    throughput_qps: float
    median_with_transfers_ms: float
    throughput_with_transfers_qps: float
    iterations: int
    variation: float  # standard deviation over mean
    median_variation: float = 0.0  # interquartile range over median, of each tenth's median
    stable: bool
    cuda_graph: bool
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    profile: int = 0  # the optimization profile that was timed
    layers: tuple[LayerTime, ...] = ()  # with --layers, in the order that they ran
    layer_iterations: int = 0  # the profiler's runs, which are not among `iterations`


class Outcome(str, enum.Enum):
    """What became of a candidate. Speeds are against the default plan."""

    KEPT = "kept"
    FASTER = "faster"  # but another is faster still
    WITHIN_NOISE = "within_noise"
    SLOWER = "slower"  # in any profile; or it is the default, and another was kept
    INACCURATE = "inaccurate"  # it misses an accuracy target
    UNMEASURED = "unmeasured"  # nothing shows that it meets them
    PINNED = "pinned"  # it would undo what the user chose, so it is only timed
    FAILED = "failed"  # it does not build, or does not run


@dataclass(frozen=True, kw_only=True)
class Move:
    """The layers of one kind that a candidate has in another form than the default plan."""

    kind: str  # `attention`, `depthwise`, `stem`, `ConvTranspose`, `scales` or `rotations`
    precision: str  # `float`, or a format; for the last two kinds `static` or `per_token`
    layers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One plan that --tune tried."""

    name: str
    precision: str  # of its engine
    moves: tuple[Move, ...] = ()
    outcome: Outcome | None = None
    reason: str | None = None  # why it may not be kept
    sqnr_db: float | None = None  # its own, if that was measured
    median_ms: tuple[float, ...] = ()  # in each of `Tuning.profiles`, if it was timed
    speedup: float | None = None  # over the default plan: the geometric mean of those
    noise: float | None = None  # the fraction that a gain must exceed


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What --tune tried. The default plan comes first."""

    kept: str  # a candidate's name
    candidates: tuple[Candidate, ...]
    profiles: tuple[int, ...] = (0,)  # the optimization profiles that were timed
    fp16_is_faster: bool = False  # it was kept, or else beats what was
    file: str | None = None  # where the choice is stored
    reused: bool = False  # the choice and these figures are an earlier build's

    def __post_init__(self) -> None:
        if all(each.name != self.kept for each in self.candidates):
            raise ValueError(f"{self.kept!r} is kept, and is not a candidate")
        if any(len(each.median_ms) not in (0, len(self.profiles)) for each in self.candidates):
            raise ValueError("a candidate does not have one time for each profile")

    @property
    def winner(self) -> Candidate:
        return next(each for each in self.candidates if each.name == self.kept)

    @property
    def changes_the_plan(self) -> bool:
        return self.kept != self.candidates[0].name


@dataclass(frozen=True, kw_only=True)
class TableInfo:
    """The calibration table that goes with a float result."""

    path: str | None = None  # None if it was not written
    version: str | None = None  # of the TensorRT that its header names
    fp16_pins: tuple[str, ...] = ()  # nodes that the builder must be told to keep out of INT8


@dataclass(frozen=True, kw_only=True)
class DlaFit:
    """What DLA's documented rules leave on it."""

    regions: int
    mac_share: float | None = None  # None where a size is not fixed
    gpu_nodes: tuple[str, ...] = ()
    refused: tuple[str, ...] | None = None  # those that TensorRT itself named, if it was asked

    def __str__(self) -> str:
        work = "" if self.mac_share is None else f"{self.mac_share:.1%} of the work, in "
        return f"{work}{self.regions} region(s); {len(self.gpu_nodes)} node(s) fall back to the GPU"


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `build`, `quantize` or `calibrate`."""

    format: int = REPORT_FORMAT
    trtq_version: str = __version__
    model: str
    output: str | None = None
    output_bytes: int | None = None
    model_weight_bytes: int | None = None
    weight_bytes: int | None = None  # of the result, with its scales
    target: str = "trt10"
    remainder: str | None = None  # `fp16`, `fp32`, or `model` for the types of the user's file
    calibration: Calibration | None = None  # None for a float engine
    layers: tuple[Layer, ...] = ()
    fp32_pins: tuple[str, ...] = ()  # nodes that a weakly typed builder must be told to keep FP32
    table: TableInfo | None = None
    dla: DlaFit | None = None
    ranges: tuple[Range, ...] = ()
    accuracy: Accuracy = Accuracy()
    profile: Profile = field(default_factory=dict)  # the first of `profiles`
    profiles: tuple[Profile, ...] = ()  # dynamic inputs only
    dimensions: Declared = field(default_factory=dict)  # of every input, as the result has them
    interface: Interface = field(default_factory=Interface)  # --raw-images and --io
    metadata: dict[str, str] = field(default_factory=dict)  # the model's `metadata_props`
    planned_mac_share: float | None = None  # of all the work, in the layers planned as quantized
    engine: EngineInfo | None = None
    fallback: Fallback | None = None
    triton_plan: str | None = None  # with --triton-repo
    timing: Timing | None = None
    baseline: Timing | None = None  # the FP16 engine of --baseline
    baseline_bytes: int | None = None
    tuning: Tuning | None = None
    warnings: tuple[str, ...] = ()
    fingerprint: dict[str, str] = field(default_factory=dict)  # what --if-stale compares
    stale: str | None = None  # why --if-stale had to build
    up_to_date: bool = False  # --if-stale found nothing to do
    examples: tuple[Example, ...] = ()  # not in the JSON


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something in a model's quantization that TensorRT would mishandle."""

    severity: str  # `error`: it would crash, refuse or compute wrongly; `warning`: run in float
    rule: str
    node: str
    problem: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. `layers` holds the quantized ones, most harmful first."""

    format: int = REPORT_FORMAT
    model: str
    other: str
    accuracy: Accuracy
    layers: tuple[Layer, ...] = ()
    preprocessing: str | None = None
    preprocessed: str = "images"  # what that made the inputs of: images, text or sound
    warnings: tuple[str, ...] = ()
    missed: str | None = None  # the goal that was given and is not met
    examples: tuple[Example, ...] = ()  # not in the JSON


@dataclass(frozen=True, kw_only=True)
class CacheEntry:
    """Field names are the keys of `trtq cache --json`."""

    id: str
    model: str  # its name when it was calibrated
    data: str = ""
    samples: int | None = None
    sqnr_db: float | None = None
    formats: tuple[str, ...] = ()  # that it has a result for; `sqnr_db` is the first one's
    current: bool = False  # a build without data uses it
    path: str
    warnings: tuple[str, ...] = ()
    problem: str | None = None  # `damaged`, `unreadable` or `from a newer trtq`
