"""A failure of ONNX Runtime on the unquantized model, in the user's terms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from trtq.errors import InputError
from trtq.graph.signature import Feed
from trtq.options.shapes import format_shapes
from trtq.ort.runtime import LoadError, RunError


class FloatModelError(InputError):
    """The unquantized model cannot run on what it was fed. `cause` is ONNX Runtime's own word,
    and `feed` what it failed on."""

    def __init__(self, message: str, cause: str = "", feed: Feed | None = None) -> None:
        super().__init__(message)
        self.cause, self.feed = cause, feed


@contextlib.contextmanager
def blaming_the_model(feed: Feed) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        shapes = format_shapes({name: array.shape for name, array in feed.items()})
        remedy = f"It was fed {shapes}. Give it data of a shape and range that it accepts."
        if isinstance(error, LoadError):
            remedy = (
                "ONNX Runtime cannot load it, whatever the data. Export it again, or pass a "
                "TensorRT text cache to --calib."
            )
        raise FloatModelError(
            f"the float model itself fails, before any quantization: {error} {remedy}",
            str(error),
            feed,
        ) from None
