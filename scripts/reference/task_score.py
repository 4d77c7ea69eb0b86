"""Score a quantized model of scripts/export_models.py on its evaluation samples; prints JSON.

    python task_score.py MODELS/<name> QUANTIZED.onnx

The reference is the float model. The quantized one runs as in score.py, and nothing here uses
trtq's code. The folder's name picks the figure; any other model gets its worst output's SQNR.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detections import YOLO_LEAST_SCORE, Detection, confident, matched_ious, suppressed
from score import open_session

Arrays = dict[str, np.ndarray]
DETR_LEAST_SCORE = 0.5
SPECTRUM_FRAME = 256  # a Piper voice makes sound in whole frames of this length


class Figure(NamedTuple):
    sqnr: str
    task: str


@dataclass(frozen=True)
class Runs:
    """The inputs of each run, and the outputs of the float model and of the quantized one."""

    folder: Path
    feeds: list[Arrays]
    want: list[Arrays]
    got: list[Arrays]

    def rows(self, output: str) -> tuple[np.ndarray, np.ndarray]:
        """An output of both models, as vectors along its last axis."""

        def joined(runs: list[Arrays]) -> np.ndarray:
            return np.concatenate([run[output].reshape(-1, run[output].shape[-1]) for run in runs])

        return joined(self.want), joined(self.got)

    def stacked(self, output: str) -> tuple[np.ndarray, np.ndarray]:
        """An output of both models, joined along its batch axis."""
        want = np.concatenate([run[output] for run in self.want])
        return want, np.concatenate([run[output] for run in self.got])


def sqnr(want: np.ndarray, got: np.ndarray) -> float:
    """In dB. An error that is not finite gives minus infinity, so that `min` cannot lose it."""
    signal = np.square(want, dtype=np.float64).sum()
    noise = np.square(np.subtract(got, want, dtype=np.float64)).sum()
    if not np.isfinite(noise):
        return -np.inf
    if noise == 0:
        return np.inf
    return float(10 * np.log10(signal / noise))


def worst_sqnr(runs: Runs, outputs: list[str]) -> float:
    def flat(results: list[Arrays], name: str) -> np.ndarray:
        return np.concatenate([result[name].ravel() for result in results])

    return min(sqnr(flat(runs.want, name), flat(runs.got, name)) for name in outputs)


def any_model(runs: Runs) -> Figure:
    return Figure(f"{worst_sqnr(runs, list(runs.want[0])):.1f} dB", "")


def embeddings(runs: Runs) -> Figure:
    [output] = runs.want[0]
    want, got = runs.rows(output)
    cosines = (want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)
    return Figure(f"{sqnr(want, got):.1f} dB", f"mean cosine {cosines.mean():.4f}")


def language_model(runs: Runs) -> Figure:
    """Logits lose their mean first: Softmax ignores it, and it would flatter the SQNR."""
    want, got = (rows - rows.mean(1, keepdims=True) for rows in runs.rows("logits"))
    same = want.argmax(1) == got.argmax(1)
    return Figure(
        f"logits {sqnr(want, got):.1f} dB", f"same token {same.mean():.1%} of {len(same)}"
    )


def merged_decoder(runs: Runs) -> Figure:
    """Each step is fed the float model's cache, so errors do not add up from step to step."""
    want, got = runs.rows("logits")
    same = want.argmax(1) == got.argmax(1)
    later = np.concatenate([feed["use_cache_branch"] for feed in runs.feeds])
    cache = worst_sqnr(runs, [name for name in runs.want[0] if name != "logits"])
    return Figure(
        f"{language_model(runs).sqnr}, cache {cache:.1f} dB",
        f"same token in {same[~later].sum()} of {(~later).sum()} first steps, "
        f"{same[later].sum()} of {later.sum()} later ones",
    )


def detector(scores_db: float, want: list[list[Detection]], got: list[list[Detection]]) -> Figure:
    """`want` and `got` hold each image's detections."""
    ious = [iou for pair in zip(want, got, strict=True) for iou in matched_ious(*pair)]
    task = f"{len(ious)} of {sum(map(len, want))} boxes kept, {sum(map(len, got)) - len(ious)} new"
    if ious:
        task += f", mean IoU {np.mean(ious):.3f}"
    return Figure(f"scores {scores_db:.1f} dB", task)


def detr(runs: Runs) -> Figure:
    scores, found = [], []
    for logits, boxes in zip(runs.stacked("logits"), runs.stacked("pred_boxes"), strict=True):
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        chances = (odds / odds.sum(-1, keepdims=True))[..., :-1]  # the last class is "no object"
        scores.append(chances)
        found.append(
            [confident(*pair, DETR_LEAST_SCORE) for pair in zip(boxes, chances, strict=True)]
        )
    return detector(sqnr(*scores), *found)


def yolo(runs: Runs) -> Figure:
    def detect(image: np.ndarray) -> list[Detection]:
        return suppressed(confident(image[:4].T, image[4:].T, YOLO_LEAST_SCORE))

    want, got = runs.stacked("output0")
    scores_db = sqnr(want[:, 4:], got[:, 4:])
    return detector(scores_db, list(map(detect, want)), list(map(detect, got)))


def diffusion(runs: Runs) -> Figure:
    want, got = runs.stacked("out_sample")
    each = list(map(sqnr, want, got))
    step = runs.feeds[int(np.argmin(each))]["timestep"].item()
    return Figure(f"{sqnr(want, got):.1f} dB", f"worst at step {step:.0f}: {min(each):.1f} dB")


def denoiser(runs: Runs) -> Figure:
    clean = np.load(runs.folder / "clean.npy")

    def psnr(images: np.ndarray) -> float:
        return float(-10 * np.log10(np.mean((images - clean) ** 2)))

    want, got = runs.stacked("denoised")
    task = f"PSNR {psnr(got):.2f} dB, {psnr(want):.2f} in float"
    return Figure(f"{sqnr(want, got):.1f} dB", task)


def voice(runs: Runs) -> Figure:
    """Two models' sounds differ in length and phase, so their mean spectra are compared."""

    def spectra(results: list[Arrays]) -> np.ndarray:
        sounds = [result["output"].reshape(-1, SPECTRUM_FRAME) for result in results]
        window = np.hanning(SPECTRUM_FRAME)
        return np.stack([np.abs(np.fft.rfft(frames * window)).mean(0) for frames in sounds])

    want, got = (sum(each["output"].size for each in results) for results in (runs.want, runs.got))
    spectrum_db = sqnr(spectra(runs.want), spectra(runs.got))
    return Figure(f"spectrum {spectrum_db:.1f} dB", f"{got / want:.1%} of the length")


FIGURES: dict[str, Callable[[Runs], Figure]] = {
    "bert": embeddings,
    "decoder": merged_decoder,
    "detr": detr,
    "diffusion": diffusion,
    "dinov2": embeddings,
    "gpt2": language_model,
    "keras_unet": denoiser,
    "piper": voice,
    "whisper": embeddings,
    "yolo": yolo,
}


def evaluation_feeds(folder: Path) -> list[Arrays]:
    """One feed for each file of the folder eval, or for each row of eval.npz's shortest array."""
    if (folder / "eval").is_dir():
        return [dict(np.load(path)) for path in sorted(folder.glob("eval/*.npz"))]
    arrays = dict(np.load(folder / "eval.npz"))
    count = min(len(values) for values in arrays.values())
    pieces = {name: np.split(values, count) for name, values in arrays.items()}
    return [{name: pieces[name][index] for name in arrays} for index in range(count)]


def outputs_of(model: Path, feeds: list[Arrays], fuse: bool) -> list[Arrays]:
    session = open_session(model, fuse)
    names = [value.name for value in session.get_outputs()]
    return [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]


def score(folder: Path, quantized: Path) -> Figure:
    feeds = evaluation_feeds(folder)
    want = outputs_of(folder / "model.onnx", feeds, fuse=True)
    got = outputs_of(quantized, feeds, fuse=False)
    return FIGURES.get(folder.name, any_model)(Runs(folder, feeds, want, got))


if __name__ == "__main__":
    print(json.dumps(score(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))._asdict()))
