"""A trained YOLOv8n, as Ultralytics exports it: one output holds both boxes and scores.

It is NudeNet's detector of faces and body parts, and is for measuring only. Most photos hold
nothing that it knows, so the samples are the photos that get its highest scores.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import ImageOps
from reference.nudenet import SIZE, download

from exporters.samples import COUNT, Feed, channels_first, open_photos, save_parts

PHOTOS = {"calib": COUNT, "eval": 64}


def yolo(out: Path, photos: Path) -> None:
    download(out / "model.onnx")
    session = ort.InferenceSession(out / "model.onnx")

    def best_score(image: np.ndarray) -> float:
        return float(session.run(None, {"images": image[None]})[0][0, 4:].max())

    def samples(part: str) -> Feed:
        images = []
        for photo in open_photos(photos, part, count=None):
            letterboxed = ImageOps.pad(photo, (SIZE, SIZE), color=(114, 114, 114))
            images.append(channels_first(np.asarray(letterboxed)[None] / 255)[0])
        images.sort(key=best_score, reverse=True)
        return {"images": np.stack(images[: PHOTOS[part]])}

    save_parts(out, samples)
