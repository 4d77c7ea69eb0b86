"""Fit per-token scales and rotations, and take them where they add no kernel.

With G the sum of g² in a channel and V its variance there, a rotated token's noise is about

    sum(gain² V) * sum(G / gain²),

which is least for gain = (G / V) ** 1/4. The weights' noise has the same form. Both ways to scale
are fitted for every layer that reads tokens, so that the guard may take a dearer one later.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.recover.channels import MAX_GAIN, has_own_kernel
from trtq.accuracy.recover.technique import (
    Evidence,
    Needs,
    Recovered,
    Technique,
    TokenNoise,
    shortened,
)
from trtq.graph import operators as ops
from trtq.graph.ir import constant_slot, made_by, producer
from trtq.graph.layers import Weighted, is_pruned
from trtq.graph.signature import Array
from trtq.plan.attention import Block, attention_blocks
from trtq.plan.plan import Adjustment
from trtq.plan.precision import FP16_TINY, SAFE_PEAK
from trtq.plan.token_scales import Balance, why_not_per_token
from trtq.plan.value_columns import ValueColumns, value_columns
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8, PER_TOKEN, ROTATED, QuantSpec

_GOOD_ENOUGH = 10**-3.5  # of the whole model's noise: 35 dB needs nothing computed at run time
_WORTHWHILE = 0.85  # of a tensor's and its weights' noise with the cheaper scaling
_LEAST_SHARE = 1e-3  # of the model's noise, that it must also remove
_STEP_NOISE = 1 / (12 * INT8.largest**2)  # of a value in a range of 1
_EXACT_BITS = 11  # that FP16 holds
_LEAST_RMS = 1 / 16  # of the balanced tensor, which keeps its tokens far above their least scale
_LEAST_GAIN = 12 * FP16_TINY  # a rotation divides it by up to sqrt(128)
_LONGEST_NORM = 4  # nodes from its reduction to its result


class TokenScales(Technique):
    name = "token_scales"
    summary = "layers scaled by token"
    spec: ClassVar[QuantSpec] = PER_TOKEN

    def needs(self, layers: Sequence[Weighted], specs: Mapping[str, QuantSpec]) -> Needs:
        able = (x for x in layers if specs[x.node.name].format is INT8 and _reads_tokens(x))
        return Needs(tokens={layer.data.name for layer in able})

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        readers = {
            tensor: [layer.node.name for layer in evidence.readers[tensor]]
            for tensor in evidence.probe.tokens
            if all(map(self._suits, evidence.readers[tensor]))
        }
        whole, tensors = sum(recovered.noises(evidence)), evidence.graph.all_tensors()
        is_needed = bool(recovered.inputs) or whole > _GOOD_ENOUGH
        blocks = {block.projection: block for block in attention_blocks(evidence.graph)}

        def fit_tensor(name: str) -> _Fit:
            block = blocks.get(readers[name][0]) if self.spec.rotated else None
            fold = _fold_for(evidence, block) if block else None
            return _Fit(evidence, recovered, name, readers[name], self.spec, fold)

        fits = each_layer(fit_tensor, readers, evidence.workers)
        for (name, layers), fit in zip(readers.items(), fits, strict=True):
            if not fit.is_usable:
                continue
            before = _noise_so_far(recovered, name, layers)
            if layers[0] in blocks:  # a kernel joins the heads of float attention anyway
                is_better = fit.total < before
            else:
                is_better = fit.total < min(_WORTHWHILE * before, before - _LEAST_SHARE * whole)
                is_better &= _is_free(tensors[name], self.spec)
            for each in layers:
                self._add(recovered, each, fit)
            if is_better and is_needed:
                recovered.inputs |= dict.fromkeys(layers, self.spec)

    def _suits(self, layer: Weighted) -> bool:
        if why_not_per_token(layer.node, self.spec):
            return False
        return not (self.spec.rotated and is_pruned(layer.weight.values))

    def _add(self, recovered: Recovered, layer: str, fit: _Fit) -> None:
        edits = fit.balance.edits(layer)
        recovered.adjustments.append(Adjustment(self.name, edits, layer, activations=self.spec))
        recovered.balances[layer, self.spec] = fit.balance
        recovered.token_noise[layer, self.spec] = fit.noise[layer]


class Rotation(TokenScales):
    name = "rotation"
    summary = "layers scaled by token and rotated"
    spec = ROTATED


def _fold_for(evidence: Evidence, block: Block) -> ValueColumns | None:
    """None where V is pruned, or a pair of the model's own counts on its values."""
    fold = value_columns(evidence.graph, block, evidence.shapes)
    if fold is None or fold.layer in evidence.locked or block.mix in evidence.locked:
        return None
    return None if is_pruned(evidence.graph.by_name()[fold.layer].inputs[1].values) else fold


def _noise_so_far(recovered: Recovered, tensor: str, layers: Sequence[str]) -> float:
    if spec := recovered.inputs.get(layers[0]):
        return sum(sum(recovered.token_noise[name, spec]) for name in layers)
    return float(recovered.curves[tensor].min() + sum(recovered.weight_noise[n] for n in layers))


class _Fit:
    """Of the tensor `name`, for the `layers` that read it."""

    def __init__(
        self,
        evidence: Evidence,
        recovered: Recovered,
        name: str,
        layers: Sequence[str],
        spec: QuantSpec,
        fold: ValueColumns | None,
    ) -> None:
        self._evidence, self._source = evidence, evidence.activations[name]
        self._rows = evidence.probe.tokens[name]
        self._squares, variances = self._source.weighted_moments()
        gains = self._scaled_for_fp16(_even_gains(self._squares, variances), recovered.gains[name])

        # What lowering sees is the smoothed tensor.
        smoothing = recovered.gains[name]
        self.balance = Balance(
            shortened(self._source.mean * smoothing, _EXACT_BITS),
            shortened(gains / smoothing, _EXACT_BITS),
            spec.rotated,
            fold,
        )
        self._gains = self.balance.gains * smoothing
        self._unsmoothed = replace(self.balance, gains=self._gains)
        own, nodes = self._noise_of_the_tensor(), evidence.graph.by_name()
        shares = {layer: evidence.shares[layer][name] for layer in layers}
        self.noise = {
            each: TokenNoise(own * share, self._noise_of_the_weight(Weighted(nodes[each], 1)))
            for each, share in shares.items()
        }
        self.total = sum(map(sum, self.noise.values()))
        largest = max(np.abs(self.balance.centres).max(), self.balance.gains.max())
        if fold:  # V itself may be far larger than any mean of it
            peak = evidence.peaks.get(nodes[fold.layer].outputs[0].name, 0.0)
            largest = max(largest, peak * self._gains.max())
        fits_fp16 = largest < SAFE_PEAK and self.balance.gains.min() > _LEAST_GAIN
        self.is_usable = bool(np.isfinite(self.total) and fits_fp16)

    def _scaled_for_fp16(self, gains: Array, smoothing: Array) -> Array:
        """Their common factor is free. The weights keep their size, if the tensor then fits."""
        source, squares = self._source, self._squares + 1e-60
        factor = math.sqrt((squares / gains**2).sum() / (squares / smoothing**2).sum())
        rms = math.sqrt((gains**2 * source.variance).mean()) + 1e-30
        longest = np.linalg.norm(gains * (source.peak + np.abs(source.mean))) + 1e-30
        return np.asarray(gains * min(max(factor, _LEAST_RMS / rms), SAFE_PEAK / longest))

    def _noise_of_the_tensor(self) -> float:
        values = (self._rows.values.astype(np.float32) - self._source.mean) * self._gains
        values = self.balance.rotate(values, 1)
        peaks = np.abs(values).max(1).astype(np.float64)
        # A token's sum(g²) is taken to lie in the channels as all tokens' does.
        spread = (self._squares / self._gains**2).sum() / max(self._squares.sum(), 1e-60)
        return float(_STEP_NOISE * spread * (self._rows.weights @ peaks**2) / self._runs)

    def _noise_of_the_weight(self, layer: Weighted) -> float:
        axis, probe, name = int(not layer.axis), self._evidence.probe, layer.node.name
        weight = self._unsmoothed.of_the_weight(layer.weight.values, axis)
        peaks = np.abs(weight).max(axis).astype(np.float64) * layer.node.attrs.get("alpha", 1.0)
        averaging = probe.squares.get(name, 0) * (self._gains**2 * self._source.variance).sum()
        adding_up = probe.coherent.get(name, 0) * (self._gains**2 * self._source.drift).sum()
        return float(_STEP_NOISE * (peaks**2 * (averaging + adding_up)).sum() / self._runs)

    @property
    def _runs(self) -> int:
        return max(self._evidence.probe.runs, 1)


def _even_gains(squares: Array, variances: Array) -> Array:
    """A channel that the samples left dead is credited with a little, since other data may not."""
    squares, variances = (
        x + 0.01 * np.median(x) + 1e-9 * x.mean() + 1e-60 for x in (squares, variances)
    )
    gains = (squares / variances) ** 0.25
    return np.asarray(np.clip(gains / np.median(gains), 1 / MAX_GAIN, math.sqrt(MAX_GAIN)))


def _reads_tokens(layer: Weighted) -> bool:
    """A classifier's head reads one row for each sample, and has no work to speak of."""
    if why_not_per_token(layer.node, PER_TOKEN):
        return False
    if layer.node.op == "MatMul" and len(layer.data.shape) > 2:
        return True
    source = _before_reshapes(layer.data)
    shape = list(source.shape or ())
    if len(shape) < 3 or made_by(source) in ops.GLOBAL_POOLS | ops.POOLS:
        return False
    may_be_channels = shape[-1] == layer.input_channels or not isinstance(shape[-1], int)
    return may_be_channels or made_by(source) == "Transpose"  # as attention's heads are joined


def _is_free(tensor: gs.Tensor, spec: QuantSpec) -> bool:
    """Whether TensorRT-RTX joins the new nodes to the kernel that makes `tensor`. A rotation would
    split a norm's in two."""
    tensor = _before_reshapes(tensor)
    return has_own_kernel(tensor) and not (spec.rotated and _is_a_norm(tensor, _LONGEST_NORM))


def _before_reshapes(tensor: gs.Tensor) -> gs.Tensor:
    while made_by(tensor) in ops.RESHAPES:
        tensor = producer(tensor).inputs[0]
    return tensor


def _is_a_norm(tensor: gs.Tensor, depth: int) -> bool:
    op = made_by(tensor) or ""
    if op.endswith("Normalization") or op in ("Sqrt", "ReduceL2"):
        return True
    is_a_step = op in ("Mul", "Div", "Reciprocal", "Cast")
    is_a_step |= op == "Add" and constant_slot(producer(tensor)) is not None
    return (
        is_a_step and depth > 0 and any(_is_a_norm(x, depth - 1) for x in producer(tensor).inputs)
    )
