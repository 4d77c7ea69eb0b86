"""Image files as an input's values: `(pixel * pixel-scale - mean) / std`, in the model's layout."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtq.errors import InputError
from trtq.graph.interface import BYTE_SCALE
from trtq.graph.signature import Array, Shape, TensorSpec
from trtq.options import DataOptions, is_given
from trtq.samples.limits import MAX_IMAGE_PIXELS, UNPACKED_PIXELS, UNPACKED_PIXELS_PER_BYTE
from trtq.samples.matching import Extremes, describe_inputs, is_float
from trtq.samples.preprocessing import choose_recipe, doubts
from trtq.samples.provenance import ImagePlacement, Provenance
from trtq.samples.reading import Reading
from trtq.samples.store import Account
from trtq.system.progress import Progress
from trtq.system.threads import core_count, in_order

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF", "TGA")
_MOST_DECODERS = 4
_LARGE_PIXELS = 10_000_000  # such images are decoded one at a time
_DEEP_MODES = ("I", "F")  # one channel of more than 8 bits
_Decoded = tuple[Array, ImagePlacement]


def add_image_files(files: Sequence[Path], reading: Reading) -> Account:
    spec, masks = _image_input(reading.inputs)
    places, seen, options = reading.chosen(len(files)), Extremes(), reading.options
    reader = ImageReader(spec, reading, files[0])
    reading.store.prepare[spec.name] = reader.normalize
    progress = Progress("Reading images", len(places), "--samples N would shorten it.")
    with progress, contextlib.closing(reader.decode_all(files[x] for x in places)) as images:
        for place, (pixels, placement) in zip(places, images, strict=True):
            feed = {spec.name: pixels} | {x.name: _whole_mask(x, placement) for x in masks}
            origin = Provenance(str(files[place]), files[place], place, placement)
            seen.update(reading.add(feed, reader.batch, origin)[spec.name])
            progress.advance()
    reading.warnings.extend(doubts(reader.recipe, options))
    formula = reader.recipe.formula
    if reader.float_images and options.pixel_scale is None and formula.pixel_scale == BYTE_SCALE:
        reading.warnings.append(
            f"{len(reader.float_images)} image(s) hold floats, which were divided by 255 as 8-bit "
            "pixels are. If they are scaled already, add --pixel-scale 1; if not, "
            "--pixel-scale 1/255."
        )
    text = reader.describe(seen.lowest, seen.highest)
    return Account(total=len(files), kind="images", preprocessing=text, formula=formula)


def _image_input(inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, list[TensorSpec]]:
    """And any mask of the pixels that are no padding, as a DETR takes."""
    masks = [x for x in inputs if x.name == "pixel_mask" and len(x.shape or ()) == 3]
    others = [spec for spec in inputs if spec not in masks]
    if len(others) != 1:
        raise InputError(
            f"images can feed only a model with one input, and this one has {len(inputs)}: "
            f"{describe_inputs(inputs)}. Give a .npz with an array for each, or a .py with "
            "load_data()."
        )
    return others[0], masks


def _whole_mask(spec: TensorSpec, placement: ImagePlacement) -> Array:
    sizes = zip(
        (spec.shape or ())[1:], (placement.input_height, placement.input_width), strict=True
    )
    return np.ones([1, *(own if isinstance(own, int) else size for own, size in sizes)], np.uint8)


class ImageReader:
    """Decodes and resizes images for one input. `first` sizes what nothing else does."""

    def __init__(self, spec: TensorSpec, reading: Reading, first: Path) -> None:
        self._spec = spec
        self.float_images: list[Path] = []  # those decoded so far whose pixels are floats
        self._turn = threading.Lock()
        wanted = reading.wanted_shapes.get(spec.name)
        self._layout, sizes = _layout(spec, wanted, reading.options.size)
        self.batch = sizes.get("N", 1)
        self.recipe = choose_recipe(reading.options, spec, reading.model)
        has_own_sizes = self.recipe.resizing.edges and not {"H", "W"} & sizes.keys()
        sizes = dict(zip("HW", self.recipe.size or (), strict=False)) | sizes
        if not {"C", "H", "W"} <= sizes.keys():
            with _open(first) as image:
                _load(image, first)
                grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
                grey = grey and len(self.recipe.formula.mean) == 1
                sizes = {"C": 1 if grey else 3, "H": image.height, "W": image.width} | sizes
        self._channels = sizes["C"]
        self._size = None if has_own_sizes else self._checked((sizes["W"], sizes["H"]))
        self._formula = self.recipe.formula
        self.scale = self._formula.pixel_scale
        self._mean = self._per_channel(self._formula.mean, "mean", reading.options)
        self._std = self._per_channel(self._formula.std, "std", reading.options)

    def _checked(self, size: tuple[int, int]) -> tuple[int, int]:
        if not 0 < size[0] * size[1] <= MAX_IMAGE_PIXELS:
            raise InputError(
                f"input {self._spec.name!r} would get images of {size[1]}x{size[0]}; the "
                f"limits are 1 and {MAX_IMAGE_PIXELS:,} pixels. Give another --size."
            )
        return size

    def decode_all(self, paths: Iterable[Path]) -> Generator[_Decoded, None, None]:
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
        origin = f", from {self.recipe.origin}" if self.recipe.origin else ""
        resizing = self.recipe.resizing.describe(self._size)
        return (
            f"{self._formula.colours(self._channels)}, {resizing}, "
            f"{self._formula}, {self._layout}{origin}; values from {lowest:.3g} to {highest:.3g}"
        )

    def _per_channel(self, values: tuple[float, ...], name: str, options: DataOptions) -> Array:
        if len(values) != self._channels and len(set(values)) == 1 and not is_given(options, name):
            values = values[:1]
        if len(values) not in (1, self._channels):
            owner = (
                f"--{name}" if is_given(options, name) else f"the {name} of {self.recipe.origin}"
            )
            raise InputError(
                f"{owner} has {len(values)} values and input {self._spec.name!r} ({self._spec}) "
                f"has {self._channels} channel(s). Give --{name} one value, or one per channel."
            )
        shape = [-1 if axis == "C" else 1 for axis in self._layout]
        return np.array(values, np.float32).reshape(shape)

    def _decode(self, path: Path) -> _Decoded:
        with _open(path) as image:
            is_large = image.width * image.height > _LARGE_PIXELS
            with self._turn if is_large else contextlib.nullcontext():
                decoded = self._pixels(_load(image, path), path)
                image.close()  # frees its memory before the next one's turn
        return decoded

    def _pixels(self, image: Image.Image, path: Path) -> _Decoded:
        resizing = self.recipe.resizing
        size = self._size or self._checked(resizing.own_size(*image.size))
        if image.mode == "F":
            self.float_images.append(path)
        if image.mode[0] in _DEEP_MODES:
            depth = np.float32(1 if image.mode == "F" else 257)  # 65535 becomes 255
            levels = Image.fromarray(np.asarray(image).astype(np.float32) / depth)
            grey, placement = resizing.apply(levels, size)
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
            pixels, placement = resizing.apply(image, size)
            pixels = np.atleast_3d(pixels)
        if self._formula.bgr and self._channels >= 3:
            pixels = pixels[..., [2, 1, 0, 3][: self._channels]]
        axes = ["NHWC".index(axis) for axis in self._layout]
        spare = [axis for axis in range(4) if axis not in axes]
        laid_out = pixels[None].transpose(spare + axes)[(0,) * len(spare)]
        return np.ascontiguousarray(laid_out), placement


def _layout(
    spec: TensorSpec, wanted: Shape | None, asked_size: tuple[int, int] | None
) -> tuple[str, dict[str, int]]:
    """The order of the input's axes, and the size of those that the model or a flag fixes."""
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
    for axis, size in zip("HW", asked_size or (), strict=False):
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
