"""Image files as an input's values: `(pixel * pixel-scale - mean) / std`, in the model's layout."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtq.errors import InputError
from trtq.graph.signature import Array, TensorSpec
from trtq.options import DataOptions
from trtq.samples.limits import MAX_IMAGE_PIXELS, UNPACKED_PIXELS, UNPACKED_PIXELS_PER_BYTE
from trtq.samples.matching import describe_inputs, is_float
from trtq.samples.pixels import stated_formula
from trtq.samples.provenance import ImagePlacement
from trtq.system.threads import core_count, in_order

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF", "TGA")
_RESIZED = {"stretch": "stretched", "crop": "centre-cropped", "letterbox": "letterboxed"}
_MOST_DECODERS = 4
_LARGE_PIXELS = 10_000_000  # such images are decoded one at a time
_DEEP_MODES = ("I", "F")  # one channel of more than 8 bits


class ImageReader:
    """Decodes and resizes images for a model's one input. `first` sizes what nothing else does."""

    def __init__(self, inputs: Sequence[TensorSpec], options: DataOptions, first: Path) -> None:
        if len(inputs) != 1:
            raise InputError(
                f"images can feed only a model with one input, and this one has {len(inputs)}: "
                f"{describe_inputs(inputs)}. Give a .npz with an array for each, or a .py with "
                "load_data()."
            )
        self._spec, self._options = inputs[0], options
        self.float_images: list[Path] = []  # those decoded so far whose pixels are floats
        self._turn = threading.Lock()
        self._layout, sizes = _layout(self._spec, options)
        self.batch = sizes.get("N", 1)
        if not {"C", "H", "W"} <= sizes.keys():
            with _open(first) as image:
                _load(image, first)
                grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
                sizes = {"C": 1 if grey else 3, "H": image.height, "W": image.width} | sizes
        self._channels, self._size = sizes["C"], (sizes["W"], sizes["H"])
        if not 0 < sizes["H"] * sizes["W"] <= MAX_IMAGE_PIXELS:
            raise InputError(
                f"input {self._spec.name!r} would get images of {sizes['H']}x{sizes['W']}; the "
                f"limits are 1 and {MAX_IMAGE_PIXELS:,} pixels. Give another --size."
            )
        self._formula = stated_formula(options, self._spec)
        self.scale = self._formula.pixel_scale
        self._mean = self._per_channel(self._formula.mean, "--mean")
        self._std = self._per_channel(self._formula.std, "--std")

    def decode_all(
        self, paths: Sequence[Path]
    ) -> Generator[tuple[Array, ImagePlacement], None, None]:
        """Each image's resized pixels, decoded on several cores and only a few ahead."""
        return in_order(self._decode, paths, min(core_count(), _MOST_DECODERS))

    def normalize(self, pixels: Array) -> Array:
        values = pixels.astype(np.float32)
        if self.scale == 1 / 255:
            values /= 255  # bit for bit what users' own code gives
        else:
            values *= self.scale
        values -= self._mean
        values /= self._std
        return values if is_float(self._spec.dtype) else np.rint(values)

    def describe(self, lowest: float, highest: float) -> str:
        options = self._options
        colours = self._formula.colours(self._channels)
        padding = f" with {options.pad_value:g}" if options.resize == "letterbox" else ""
        return (
            f"{colours}, {_RESIZED[options.resize]} to {self._size[1]}x{self._size[0]}{padding}, "
            f"{self._formula}, {self._layout}; values from {lowest:.3g} to {highest:.3g}"
        )

    def _per_channel(self, values: tuple[float, ...], flag: str) -> Array:
        if len(values) not in (1, self._channels):
            raise InputError(
                f"{flag} has {len(values)} values and input {self._spec.name!r} ({self._spec}) has "
                f"{self._channels} channel(s). Give one value, or one per channel."
            )
        shape = [-1 if axis == "C" else 1 for axis in self._layout]
        return np.array(values, np.float32).reshape(shape)

    def _decode(self, path: Path) -> tuple[Array, ImagePlacement]:
        with _open(path) as image:
            is_large = image.width * image.height > _LARGE_PIXELS
            with self._turn if is_large else contextlib.nullcontext():
                pixels = self._pixels(_load(image, path), path)
                placement = self._placement(*image.size)
                image.close()  # frees its memory before the next one's turn
        return pixels, placement

    def _placement(self, width: int, height: int) -> ImagePlacement:
        across, down = self._size
        x, y, left, top = across / width, down / height, 0.0, 0.0
        if self._options.resize == "crop":
            x = y = max(x, y)
            left, top = (across - width * x) / 2, (down - height * y) / 2
        elif self._options.resize == "letterbox":
            inner = [max(1, round(side * min(x, y))) for side in (width, height)]
            x, y = inner[0] / width, inner[1] / height
            left, top = (across - inner[0]) // 2, (down - inner[1]) // 2
        return ImagePlacement(width, height, across, down, x, y, left, top)

    def _pixels(self, image: Image.Image, path: Path) -> Array:
        if image.mode == "F":
            self.float_images.append(path)
        if image.mode[0] in _DEEP_MODES:
            depth = np.float32(1 if image.mode == "F" else 257)  # 65535 becomes 255
            grey = self._resize(Image.fromarray(np.asarray(image).astype(np.float32) / depth))
            planes = [grey] * min(self._channels, 3)
            if self._channels == 4:
                planes.append(np.full_like(grey, 255))
            pixels = np.stack(planes, -1)
        else:
            try:
                image = image.convert("RGBA") if image.mode in ("P", "PA") else image
                image = image.convert(_MODES[self._channels])
            except ValueError as error:
                raise InputError(f"{path}: {error}. Save it as RGB or grey.") from None
            pixels = np.atleast_3d(self._resize(image))
        if self._options.bgr and self._channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][: self._channels]]
        axes = ["NHWC".index(axis) for axis in self._layout]
        spare = [axis for axis in range(4) if axis not in axes]
        return np.ascontiguousarray(pixels[None].transpose(spare + axes)[(0,) * len(spare)])

    def _resize(self, image: Image.Image) -> Array:
        method, size = Image.Resampling.BILINEAR, self._size
        if self._options.resize == "crop":
            return np.asarray(ImageOps.fit(image, size, method))
        if self._options.resize == "stretch":
            return np.asarray(image.resize(size, method))
        ratio = min(size[0] / image.width, size[1] / image.height)
        width, height = (max(1, round(side * ratio)) for side in image.size)
        canvas = Image.new(image.mode, size, (round(self._options.pad_value),) * len(image.mode))
        corner = (size[0] - width) // 2, (size[1] - height) // 2
        canvas.paste(image.resize((width, height), method), corner)
        return np.asarray(canvas)


def _layout(spec: TensorSpec, options: DataOptions) -> tuple[str, dict[str, int]]:
    """The order of the input's axes, and the size of those that the model or a flag fixes."""
    wanted = options.wanted_shapes.get(spec.name)
    declared = spec.shape or ("?",) * len(wanted or "NCHW")
    known = list(declared)
    if wanted is not None and len(wanted) == len(declared):
        known = [b if isinstance(a, str) else a for a, b in zip(declared, wanted, strict=True)]
    candidates: tuple[str, ...] = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC")}.get(len(known), ())
    if len(known) == 3 and (known[0] == 1 or isinstance(declared[0], str)):
        candidates = ("HWC",)  # else a batch of grey images
    layouts = [name for name in candidates if known[name.index("C")] in _MODES]
    if len(known) == 4:
        layouts += [name for name in candidates if isinstance(known[name.index("C")], str)]
    if len(known) == 3:
        layouts.append("NHW")
    if not layouts:
        raise InputError(
            f"input {spec.name!r} is {spec}, which is not an image of 1, 3 or 4 channels. "
            "Give arrays: a .npy, a .npz, or a .py with load_data()."
        )
    layout = layouts[0]
    sizes = {a: size for a, size in zip(layout, known, strict=True) if isinstance(size, int)}
    for axis, size in zip("HW", options.size or (), strict=False):
        if declared[layout.index(axis)] != size and isinstance(declared[layout.index(axis)], int):
            raise InputError(f"--size does not fit input {spec.name!r}, which is {spec}. Drop it.")
        sizes[axis] = size
    return layout, sizes | {"N": max(1, sizes.get("N", 1))} | ({} if "C" in layout else {"C": 1})


def _open(path: Path) -> Image.Image:
    """The image, of which only the header has been read."""
    Image.init()
    with _reading(path):
        size = path.stat().st_size
        image = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
    pixels = image.width * image.height
    if pixels <= min(MAX_IMAGE_PIXELS, UNPACKED_PIXELS + UNPACKED_PIXELS_PER_BYTE * size):
        return image
    image.close()
    raise _too_large(path)


def _load(image: Image.Image, path: Path) -> Image.Image:
    """Decode `image`, and turn it upright."""
    with _reading(path):
        image.load()
    # Viewers ignore damaged EXIF too.
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError):
        ImageOps.exif_transpose(image, in_place=True)
    return image


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {path}: {cause}. Remove or replace it.") from None


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit of {UNPACKED_PIXELS:,} pixels plus {UNPACKED_PIXELS_PER_BYTE} "
        f"for each byte of the file, and {MAX_IMAGE_PIXELS:,} at most. Shrink it."
    )
