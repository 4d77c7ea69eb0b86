"""The stored choice of --tune. The example's figures are made up."""

import shutil
from pathlib import Path

from trtq.results import Fallback, Move
from trtq.store.remembered import BuildKey, find_tuning, tuning_path

STORED = Path(__file__).parents[1] / "stored" / "tuning-format1.json"
KEY, QUESTION = BuildKey("0" * 64, "TensorRT 10.16.0.72", "Orin"), "1" * 64


def place(key):
    path = tuning_path(Path("cache"), key, QUESTION)
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(STORED, path))


def test_format_1_opens():
    path = place(KEY)
    assert path.name == "883daf6b16b0b673269f.json"
    stored, found = find_tuning([Path("cache")], KEY, QUESTION)
    assert found == path and stored.fallback == Fallback(qdq_weights=True)
    assert stored.tuning.winner.moves == (Move(kind="stem", precision="float", layers=("conv",)),)


def test_another_gpu_or_version_has_no_use_for_it_even_under_its_own_name():
    place(KEY)
    for key in (
        BuildKey("0" * 64, "TensorRT 10.16.0.72", "L4"),
        BuildKey("0" * 64, "TensorRT 10.3.0.26", "Orin"),
    ):
        place(key)
        assert find_tuning([Path("cache")], key, QUESTION) is None
