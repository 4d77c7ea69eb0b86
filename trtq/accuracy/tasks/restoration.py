"""An image model whose output is mostly its input, as a denoiser's or an upscaler's is.

Passing the input on would score well. What the model adds to it is the signal.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from trtq.accuracy.tasks.pictures import as_image, picture
from trtq.accuracy.tasks.task import Case, Clues, Namer, Task, Tensors
from trtq.graph.signature import Array
from trtq.graph.writer import Writer
from trtq.results import Example

_MOSTLY = 0.8  # of the output's variance, that the input explains
_LEAST_ADDED = 1e-5  # of the output's power: less than that, FP16 itself would drown
_DIFFERENCE_GAIN = 8


@dataclass(kw_only=True)
class Restoration(Task):
    """The output is about `gain * image + offset`, with the image enlarged by `factors`."""

    kind = "image"
    rank = 60
    form = "an image of its input's shape, or a whole multiple of that"
    has_agreement = False

    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    image: str
    factors: tuple[int, ...]
    gain: float
    offset: float
    description: str = "what the model adds to its input"

    @classmethod
    def find(cls, clues: Clues, name: str, *, is_asked: bool) -> Task | None:
        """A diffusion model's output can resemble its input too. It takes a time step as well."""
        output, inputs = clues.values[name], [tensor.name for tensor in clues.graph.inputs]
        is_all_images = all(clues.feed[each].ndim == 4 for each in inputs)
        if output.ndim != 4 or name not in clues.judged or not (is_asked or is_all_images):
            return None
        for image in (each for each in inputs if clues.feed[each].ndim == 4):
            factors, rests = np.divmod(output.shape, np.maximum(clues.feed[image].shape, 1))
            has_colours = min(output.shape[1], output.shape[3]) <= 4
            if rests.any() or factors[0] != 1 or 1 not in factors[1::2] or not has_colours:
                continue
            gain, offset, added = _fit(clues.feed[image], output, factors)
            power, variance = (
                np.square(output, dtype=np.float64).mean(),
                output.var(dtype=np.float64),
            )
            if added > _LEAST_ADDED * power and (is_asked or added < (1 - _MOSTLY) * variance):
                return cls(
                    outputs=(name,),
                    reads=(name,),
                    image=image,
                    factors=tuple(factors.tolist()),
                    gain=gain,
                    offset=offset,
                )
        return None

    def read(self, write: Writer, tensors: Tensors) -> dict[str, gs.Tensor]:
        (name,), image = self.reads, tensors[self.image]
        if max(self.factors) > 1:
            factors = np.array(self.factors, np.float32)
            image = write("Resize", image, gs.Variable.empty(), factors, mode="linear")
        passed_on = write("Add", write("Mul", image, self.gain), self.offset)
        return {name: write("Sub", tensors[name], passed_on)}

    def show(self, case: Case, row: int, namer: Namer) -> Example:
        want, got = (each[self.outputs[0]][row] for each in (case.want, case.got))
        low, high = float(want.min()), float(want.max())
        panels = {
            "Input": as_image(case.feed[self.image][row]),
            "Float model": as_image(want, low, high),
            "Quantized": as_image(got, low, high),
            f"Difference, times {_DIFFERENCE_GAIN}": as_image(
                abs(got - want), 0, (high - low) / _DIFFERENCE_GAIN
            ),
        }
        return Example(pictures=tuple(picture(title, image) for title, image in panels.items()))


def _fit(image: Array, output: Array, factors: Array) -> tuple[float, float, float]:
    """The gain and the offset by least squares, and the power of what they leave."""
    for axis, factor in enumerate(factors):
        image = image.repeat(factor, axis)
    x, y = image.astype(np.float64).ravel(), output.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        gain = float(np.nan_to_num(np.mean((x - x.mean()) * (y - y.mean())) / x.var()))
    offset = float(y.mean() - gain * x.mean())
    return gain, offset, float(np.square(y - gain * x - offset).mean())
