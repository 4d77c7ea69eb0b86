"""Sound files as a model's inputs, through its own feature extractor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtq.errors import InputError
from trtq.graph.signature import Array, Feed, TensorSpec
from trtq.samples import profile
from trtq.samples.limits import DEFAULT_SECONDS, MAX_SECONDS
from trtq.samples.matching import describe_inputs, is_float
from trtq.samples.processors import load_feature_extractor
from trtq.samples.provenance import Provenance
from trtq.samples.reading import Reading
from trtq.samples.store import Account
from trtq.samples.text import read_error
from trtq.system.hub import import_extra, quietly
from trtq.system.progress import track

_LEAST_SECONDS = 0.1  # a shorter clip is padded, as it may not fill a model's first window
_BLOCK_FRAMES = 1 << 14
_MASK = "attention_mask"


def takes_sound(inputs: Sequence[TensorSpec]) -> bool:
    return len(_signals(inputs)) == 1 and len(_signals(inputs)[0].shape or ()) <= 3


def _signals(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in inputs if is_float(spec.dtype) and "mask" not in spec.name.lower()]


def add_sound_files(files: Sequence[Path], reading: Reading) -> Account:
    signal = _signal_input(reading)
    extractor = load_feature_extractor(reading.options, reading.model)
    rate = getattr(extractor, "sampling_rate", None)
    if not isinstance(rate, int) or not 0 < rate <= 1_000_000:
        raise InputError(
            "the model's processor has no sampling_rate, so it is not for sound. Name the right "
            "one with --preprocess."
        )
    is_waveform = getattr(extractor, "feature_size", 1) == 1
    shortest, longest = 0, None
    if is_waveform:  # cut before the extractor, which may normalize what it is given
        shortest, longest = profile.length_range(reading.inputs, reading.options, signal, -1)
    seconds = min(longest / rate, MAX_SECONDS) if longest else max(DEFAULT_SECONDS, shortest / rate)
    places, durations = reading.chosen(len(files)), set()
    batch = reading.batch_of(signal) if len(signal.shape or "??") > 1 else 1
    for place in track(places, "Reading sound", len(places), "--samples N would shorten it."):
        path = files[place]
        clip = _read_clip(path, rate, seconds)
        durations.add(round(len(clip) / rate, 1))
        clip = np.pad(clip, (0, max(0, round(_LEAST_SECONDS * rate) - len(clip))))[:longest]
        feed = _feed(_extract(extractor, clip, path), extractor, signal, reading)
        reading.add(feed, batch, Provenance(str(path), path, place))
    span = " to ".join(f"{each:g}" for each in sorted({min(durations), max(durations)}))
    text = f"mono at {rate} Hz, by {type(extractor).__name__}, {span} s"
    return Account(total=len(files), kind="sound", preprocessing=text)


def _signal_input(reading: Reading) -> TensorSpec:
    signals = _signals(reading.inputs)
    others = [x for x in reading.inputs if x not in signals[:1] and "mask" not in x.name.lower()]
    if others or not signals:
        raise InputError(
            f"sound can feed one float input and its mask, and the model has "
            f"{describe_inputs(reading.inputs)}. Give a constant input with --freeze, or make the "
            "arrays in a .py with load_data()."
        )
    return signals[0]


def _read_clip(path: Path, rate: int, seconds: float) -> Array:
    """Its first `seconds`, in one channel at `rate`."""
    soundfile, soxr = (import_extra(name, "reading sound") for name in ("soundfile", "soxr"))
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            own_rate, left, blocks = sound.samplerate, math.ceil(seconds * sound.samplerate), []
            while len(block := sound.read(min(left, _BLOCK_FRAMES), "float32", always_2d=True)):
                blocks.append(block.mean(1))
                left -= len(block)
    except OSError as error:
        raise read_error(path, error) from None
    except (soundfile.SoundFileError, ValueError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(f"cannot read the sound {path}: {cause}. Remove or replace it.") from None
    if not blocks:
        raise InputError(f"{path} holds no sound. Remove or replace it.")
    clip = np.concatenate(blocks)
    return clip if own_rate == rate else np.asarray(soxr.resample(clip, own_rate, rate))


def _extract(extractor: Any, clip: Array, path: Path) -> Feed:
    try:
        with quietly():
            return dict(
                extractor(
                    clip,
                    sampling_rate=extractor.sampling_rate,
                    return_attention_mask=True,
                    return_tensors="np",
                )
            )
    except Exception as error:  # each extractor has its own
        raise InputError(
            f"{path}: {type(extractor).__name__} fails: {str(error)[:200].rstrip('.')}. Remove "
            "the file, or make the arrays in a .py with load_data()."
        ) from None


def _feed(made: Feed, extractor: Any, signal: TensorSpec, reading: Reading) -> Feed:
    """At a length that the input and the profile allow."""
    values = np.asarray(made.get(signal.name, made[extractor.model_input_names[0]]))
    has_time_last = values.ndim != 3 or values.shape[1] == getattr(extractor, "feature_size", 1)
    axis = -1 if has_time_last else -2
    mask = np.asarray(made.get(_MASK, np.ones((1, values.shape[axis]), np.int8)))
    shortest, longest = profile.length_range(reading.inputs, reading.options, signal, axis)
    length = min(max(values.shape[axis], shortest), longest or values.shape[axis] + shortest)
    values = _with_length(values, axis, length)
    if signal.shape is not None and values.ndim == 2:  # as [length], or [batch, 1, length]
        values = values.reshape((1,) * (len(signal.shape) - 1) + (-1,))
    masks = {spec.name: _with_length(mask, -1, length) for spec in reading.inputs}
    return masks | {signal.name: values}


def _with_length(values: Array, axis: int, length: int) -> Array:
    sides = [(0, 0)] * values.ndim
    sides[axis] = (0, max(0, length - values.shape[axis]))
    return np.pad(values, sides).take(range(length), axis)
