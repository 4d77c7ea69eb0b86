"""Smoothing: choose gains that even out a tensor's channels.

A small channel loses its digits under a scale set by a large one. A gain moves that loss to the
weights that undo it, which helps some layers and hurts others. This is SmoothQuant (Xiao et al.,
2023), and where the gains fold into the layer before, cross-layer equalization (Nagel et al.,
2019). For a channel with `room` = the tensor's largest value over its own,

    gain = room ** alpha * (its largest weight) ** beta.

Where only weights are quantized, the same gains even out the weights that share a block, and shrink
those that meet the weakest inputs. That is AWQ (Lin et al., 2023). Sizes are then by root mean
square, and an input counts only with what rounding cannot cancel.

Each recipe for alpha and beta is fitted to one half of the samples and scored on the other, and the
best, or none, is refitted to all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtq.accuracy.recover.channels import (
    MAX_GAIN,
    PINNED,
    ScaledInput,
    SmoothingConstraints,
    find_constraints,
)
from trtq.accuracy.recover.noise import ActivationNoise, WeightNoise
from trtq.accuracy.recover.technique import Evidence, Recovered, Technique
from trtq.graph.disjoint_sets import DisjointSets
from trtq.graph.signature import Array
from trtq.plan.plan import Adjustment, Edit, EditKind
from trtq.system.threads import each_layer
from trtq.targets.formats import INT8

_WORTHWHILE = 0.97  # of the noise without smoothing
_LEAST_SIZE = 0.25  # of the mean: an input whose weights are dead needs no steps of its own
_MANTISSA_STEPS = 64  # gains keep six bits, so that they are exact in FP16


class _Recipe(NamedTuple):
    alpha: float
    beta: float
    floor: float  # quantile of the channels' ranges that a rarely firing one is credited with
    margin: float = 1.0  # room kept free for values not yet seen


_NONE = _Recipe(0, 0, 0)
_RECIPES = [
    _Recipe(0.25, 0, 0),
    _Recipe(0.5, 0, 0),
    _Recipe(0.75, 0, 0.5),
    _Recipe(1.0, 0, 0),
    _Recipe(1.0, 0, 0, margin=1.5),
    _Recipe(1.0, 0, 0, margin=3.0),
    _Recipe(0.75, 0.25, 0.1),
    _Recipe(0.5, 0.5, 0.1),
]
_RECIPES_FOR_FP8 = [_Recipe(0.5, 0, 0)]  # its error is relative, but for the faintest values
_RECIPES_FOR_WEIGHTS = [_Recipe(0, 1, 0), _Recipe(0.25, 0.75, 0.1), _Recipe(0.5, 0.5, 0.1)]


class _Found(NamedTuple):
    """The gain of each variable, and what is new in the fields of `Recovered`."""

    variables: Array
    chosen: Array
    curves: dict[str, Array]
    gains: dict[str, Array]
    units: dict[str, float]
    weight_noise: dict[str, float]


class Smoothing(Technique):
    name = "smoothing"
    summary = "tensors smoothed"

    def fit(self, evidence: Evidence, recovered: Recovered) -> None:
        constraints = find_constraints(
            evidence.graph,
            evidence.edges,
            shapes=evidence.shapes,
            axes=evidence.axes,
            peaks=evidence.peaks,
            fixed=evidence.fixed,
            locked=evidence.locked,
            alone={
                group[0] for group in evidence.groups if len(group) == 1 and evidence.may_add_nodes
            },
        )
        gains = np.ones(len(constraints.ceiling))
        owner = np.full(len(gains), -1)  # of each gain that is not 1: its index in `coupled`
        coupled = _coupled(evidence.groups, constraints)

        def searched(groups: list[tuple[str, ...]]) -> _Found:
            return _GainSearch(groups, evidence, recovered.activations, constraints).best()

        for index, found in enumerate(each_layer(searched, coupled, evidence.workers)):
            gains[found.variables] = found.chosen
            owner[found.variables[found.chosen != 1]] = index
            recovered.curves |= found.curves
            recovered.gains |= found.gains
            recovered.units |= found.units
            recovered.weight_noise |= found.weight_noise

        edits: dict[int, list[Edit]] = {}
        for scaled in constraints.inputs:
            for index, edit in _edits(scaled, gains, owner):
                edits.setdefault(index, []).append(edit)
        for index in sorted(edits):
            tensors = tuple(name for group in coupled[index] for name in group)
            recovered.adjustments.append(Adjustment(self.name, tuple(edits[index]), None, tensors))


def _edits(scaled: ScaledInput, gains: Array, owner: Array) -> Iterator[tuple[int, Edit]]:
    """One edit for each set of coupled groups that has gains in this input."""
    owners = owner[scaled.variables]
    for index in np.unique(owners[owners >= 0]).tolist():
        own = np.where(owners == index, gains[scaled.variables], 1).astype(np.float16)
        yield index, Edit(EditKind.SCALE_INPUT, scaled.node, own, scaled.slot, scaled.power)


def _coupled(
    groups: Sequence[tuple[str, ...]], constraints: SmoothingConstraints
) -> list[list[tuple[str, ...]]]:
    """Gather the scale groups that share gains."""
    sets, last_user = DisjointSets[int](), np.full(len(constraints.ceiling), -1)
    for index, group in enumerate(groups):
        variables = np.concatenate([constraints.variables[name] for name in group])
        variables = variables[variables != PINNED]
        for other in np.unique(last_user[variables]).tolist():
            if other >= 0:
                sets.join(other, index)
        last_user[variables] = index
    return [[groups[index] for index in part] for part in sets.partition(range(len(groups)))]


def _credited(sizes: Array, quantile: float) -> Array:
    rank = int(quantile * (len(sizes) - 1))
    return np.asarray(np.maximum(sizes, np.partition(sizes, rank)[rank] + 1e-30))


class _GainSearch:
    """Over scale groups that share gains. `half` is 0 or 1, or None for all samples."""

    def __init__(
        self,
        groups: list[tuple[str, ...]],
        evidence: Evidence,
        activations: Mapping[str, ActivationNoise],
        constraints: SmoothingConstraints,
    ) -> None:
        self._groups, self._evidence, self._activations = groups, evidence, activations
        names = [name for group in groups for name in group]
        self.variables = np.unique(np.concatenate([constraints.variables[n] for n in names]))
        self.slots = {n: np.searchsorted(self.variables, constraints.variables[n]) for n in names}
        self._free = self.variables != PINNED
        self._formats = {evidence.formats.tensors.get(name) for name in names} - {None}
        self._bounds = {name: constraints.bounds.get(name, np.inf) for name in names}
        self._ceiling = constraints.ceiling[self.variables]
        self._floor = np.full(len(self.variables), 1 / MAX_GAIN)
        for name in constraints.bounds.keys() & self._bounds.keys():
            self._floor[self.slots[name]] = 1  # less would let a channel past the Clip's bound

        self._noises: dict[str, tuple[str, WeightNoise]] = {}  # by layer, with the tensor it reads
        self._weight_sizes = np.full(len(self.variables), 1 / MAX_GAIN)
        for name in names if self._free.any() else ():
            for layer in evidence.readers.get(name, ()):
                noise = evidence.weight_noise(layer)
                self._noises[layer.node.name] = name, noise
                if self._formats:
                    np.maximum.at(self._weight_sizes, self.slots[name], noise.input_peaks())
                else:
                    powers = noise.input_powers()
                    sizes = np.maximum(np.sqrt(powers / max(powers.mean(), 1e-60)), _LEAST_SIZE)
                    np.maximum.at(self._weight_sizes, self.slots[name], sizes)
        self._estimates = [(name, each.of_some_outputs()) for name, each in self._noises.values()]

    def best(self) -> _Found:
        recipe = self._best_recipe()
        chosen, curves = self.gains(recipe, None), self.curves(recipe)
        if recipe == _NONE:
            return _Found(self.variables, chosen, curves, {}, {}, {})
        gains = {name: chosen[slots] for name, slots in self.slots.items()}
        units, weight_noise = self.units(chosen, None), self.weight_noise(chosen)
        return _Found(self.variables, chosen, curves, gains, units, weight_noise)

    def _best_recipe(self) -> _Recipe:
        if not self._free.any() or not (self._formats or self._noises):
            return _NONE
        recipes = _RECIPES_FOR_FP8 if self._formats else _RECIPES_FOR_WEIGHTS
        recipes = _RECIPES if INT8 in self._formats else recipes
        scores = {recipe: self._noise(recipe) for recipe in recipes}
        best = min(scores, key=scores.__getitem__)
        return best if scores[best] < _WORTHWHILE * self._noise(_NONE) else _NONE

    def gains(self, recipe: _Recipe, half: int | None) -> Array:
        ones = np.ones(len(self.variables))
        if recipe == _NONE:
            return ones
        room = np.maximum(self._room(recipe, half) / recipe.margin, 1)
        evening = room if self._formats else self._room_by_power(recipe)
        gains = evening**recipe.alpha * self._weight_sizes**recipe.beta
        # So that the tensor's range stays as it is. With no range to keep, gains centre on 1.
        gains /= (gains / room).max() if self._formats else np.median(gains)
        gains = np.clip(gains, self._floor, self._ceiling)
        mantissas, exponents = np.frexp(np.where(self._free, gains, 1))
        shortened = np.floor(mantissas * _MANTISSA_STEPS) / _MANTISSA_STEPS
        return np.asarray(np.ldexp(shortened, exponents))

    def _room(self, recipe: _Recipe, half: int | None) -> Array:
        room = np.full(len(self.variables), MAX_GAIN)
        for name, unit in self.units(np.ones(len(room)), half).items():
            limit = min(unit, self._bounds[name])
            if limit > 0:
                credited = _credited(self._largest(name, half), recipe.floor)
                np.minimum.at(room, self.slots[name], limit / credited)
        return room

    def _room_by_power(self, recipe: _Recipe) -> Array:
        room = np.full(len(self.variables), MAX_GAIN)
        for name in dict.fromkeys(name for name, _ in self._noises.values()):
            credited = _credited(np.sqrt(self._evidence.uncancelled(name)), recipe.floor)
            np.minimum.at(room, self.slots[name], credited.max() / credited)
        return room

    def units(self, gains: Array, half: int | None) -> dict[str, float]:
        """For each tensor, the largest value in its group."""
        units: dict[str, float] = {}
        for group in self._groups:
            peaks = ((self._largest(name, half) * gains[self.slots[name]]).max() for name in group)
            units |= dict.fromkeys(group, float(max(peaks)))
        return units

    def weight_noise(self, gains: Array) -> dict[str, float]:
        return {
            layer: noise.total(gains[self.slots[name]])
            for layer, (name, noise) in self._noises.items()
        }

    def curves(self, recipe: _Recipe) -> dict[str, Array]:
        """Scoring on the samples fitted is too kind, and on a fit to half of them too harsh."""
        first, second = self._scored(recipe, None, 0), self._scored(recipe, None, 1)
        if recipe == _NONE:
            return {name: first[name] + second[name] for name in first}
        crossed = self._cross_validated(recipe)
        return {name: (crossed[name] + first[name] + second[name]) / 2 for name in first}

    def _noise(self, recipe: _Recipe) -> float:
        """Of the activations, each group at its best range, and of the weights."""
        gains, power = self.gains(recipe, None), self._evidence.uncancelled
        weights = sum(
            noise.total(gains[self.slots[name]], None if self._formats else power(name))
            for name, noise in self._estimates
        )
        if not self._formats:
            return weights
        curves = self._cross_validated(recipe)
        activations = sum(np.min(sum(curves[name] for name in group)) for group in self._groups)
        return float(activations + weights)

    def _cross_validated(self, recipe: _Recipe) -> dict[str, Array]:
        first, second = self._scored(recipe, 0, 1), self._scored(recipe, 1, 0)
        return {name: first[name] + second[name] for name in first}

    def _scored(self, recipe: _Recipe, fitted_to: int | None, half: int) -> dict[str, Array]:
        gains = self.gains(recipe, fitted_to)
        return {
            name: self._activations[name].curve(
                half, gains[self.slots[name]], unit, self._bounds[name]
            )
            for name, unit in self.units(gains, fitted_to).items()
        }

    def _largest(self, name: str, half: int | None) -> Array:
        activation = self._activations[name]
        return activation.peak if half is None else activation.largest[half]
