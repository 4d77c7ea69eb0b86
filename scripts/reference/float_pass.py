"""Run a reference model once over its calibration samples: the least that calibrating can cost.

python float_pass.py MODELS/<name>
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    session = ort.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
    arrays, rows = dict(np.load(folder / "calib.npz")), 2 if folder.name == "unet" else 8
    for start in range(0, len(next(iter(arrays.values()))), rows):
        session.run(None, {name: values[start : start + rows] for name, values in arrays.items()})
