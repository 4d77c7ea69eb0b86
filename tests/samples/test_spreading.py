from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions
from trtq.samples.loading import open_samples
from trtq.samples.spreading import spread

ROWS = np.arange(120, dtype=np.float32).repeat(4).reshape(120, 4)


def load(source, shape=("n", 4), **options):
    return open_samples(
        source, [TensorSpec("x", np.dtype("float32"), shape)], DataOptions(**options)
    )


@pytest.mark.parametrize("period", [2, 3, 4, 10])
def test_classes_that_take_turns_are_all_met(period):
    places = spread(40 * period, 40)
    assert [place // period for place in places] == list(range(40))
    assert (
        min(Counter(place % period for place in places)[x] for x in range(period)) >= 30 // period
    )


def saved(save, name, rows):
    save(name, rows)
    return name


def in_files():
    Path("d").mkdir()
    for number, part in enumerate(np.split(ROWS, [1, 50, 57])):
        np.save(f"d/{number}.npy", part)
    return "d"


@pytest.mark.parametrize(
    "make",
    [
        lambda: ROWS,
        lambda: [{"x": part} for part in np.split(ROWS, 6)],
        lambda: saved(np.save, "a.npy", ROWS),
        lambda: saved(np.save, "a.npy", np.asfortranarray(ROWS)),
        lambda: saved(np.savez, "a.npz", ROWS),
        lambda: saved(np.savez_compressed, "a.npz", ROWS),
        in_files,
    ],
)
def test_arrays_give_the_same_rows_however_they_are_held(make):
    samples = load(make(), samples=7)
    places = [samples.indices_in(run)[0] for run in range(7)]
    assert sorted(places) == spread(120, 7) and samples.account.total == 120
    assert [feed["x"][0, 0] for feed in samples] == places


def test_rows_that_may_be_no_batch_stay_with_their_neighbours():
    runs = [feed["x"][:, 0].tolist() for feed in load(ROWS, (4, 4), samples=10)]
    assert len(runs) == 3 and all(run == [run[0] + n for n in range(4)] for run in runs)
    assert max(runs)[0] >= 80


def test_each_class_folder_has_its_share():
    for name, count in ("a", 12), ("b", 6), ("c", 6):
        Path("d", name).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (2, 2), index).save(f"d/{name}/{index}.png")
    samples = load("d", (3, 1, 2, 2), samples=4, preprocess="unit")
    files = [file for run in range(2) for file in samples.files_in(run)]
    assert Counter(file and file.parent.name for file in files) == {"a": 2, "b": 1, "c": 1, None: 2}
