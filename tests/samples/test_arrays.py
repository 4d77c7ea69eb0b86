"""Arrays from every source: how they are cut, ordered, converted and refused."""

import io
import itertools
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from polygraphy.json import save_json

from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.options import DataOptions
from trtq.samples.loading import open_samples
from trtq.samples.synthetic import synthetic_samples


def spec(shape, name="x", dtype="float32"):
    return TensorSpec(name, np.dtype(dtype), shape)


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def load(source, *inputs, **options):
    return open_samples(source, inputs, DataOptions(**options))


def rows(arrays):
    return sorted(row.tobytes() for array in arrays for row in array)


DATA = noise(7, 3, 4, 5)
BATCHED = [spec((1, 3, 4, 5)), spec((2, 3, 4, 5)), spec(("n", 3, "h", "w"))]


class Tensor:
    """What is used of a PyTorch tensor."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, "torch.float32"

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.array


class Reader:
    def __init__(self):
        self.feeds = ({"x": row[None]} for row in DATA)

    def get_next(self):
        return next(self.feeds, None)


def saved(name, save, *arrays, **named):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        save(file, *arrays, **named)
    return name


def folder():
    for index, row in enumerate(DATA):
        saved(f"data/{index % 2}/{index}.NPY", np.save, row)
    Path("data/notes.md").write_text("stray")
    Path("data/._0.npy").write_text("a resource fork")
    return "data"


def listed(encoding):
    folder()
    names = [f'"{index % 2}\\{index}.NPY" {index}' for index in range(len(DATA))]
    Path("data/list.txt").write_bytes("\r\n".join(["# calibration", "", *names]).encode(encoding))
    return "data/list.txt"


def polygraphy_json(encoding):
    save_json([{"x": row[None]} for row in DATA], "inputs.json")
    Path("inputs.json").write_text(Path("inputs.json").read_text(), encoding)
    return "inputs.json"


def script():
    saved("code/x.npy", np.save, DATA)
    Path("code/beside_the_loader.py").write_text("import numpy\nDATA = numpy.load('code/x.npy')")
    Path("code/loader.py").write_text(
        "def load_data():\n    from beside_the_loader import DATA\n    yield {'x': DATA}\n"
    )
    return Path("code/loader.py")


def reused_buffer():
    buffer = np.empty_like(DATA[:1])
    for row in DATA:
        buffer[0] = row
        yield buffer


SOURCES = {
    "npy": lambda: saved("a.npy", np.save, DATA),
    "no suffix": lambda: saved("a", np.save, DATA),
    "npz": lambda: saved("a.npz", np.savez, labels=np.arange(7), x=DATA),
    "unnamed npz": lambda: saved("a.npz", np.savez, DATA),
    "compressed": lambda: saved("a.npz", np.savez_compressed, x=DATA),
    "fortran": lambda: saved("a.npy", np.save, np.asfortranarray(DATA)),
    "fortran runs": lambda: saved("a.npz", np.savez_compressed, x=np.asfortranarray(DATA[None])),
    "big-endian float64": lambda: saved("a.npy", np.save, DATA.astype(">f8")),
    "run axis": lambda: DATA[:, None],
    "reversed": lambda: DATA[::-1],
    "strided": lambda: np.asfortranarray(DATA),
    "folder": folder,
    "list": lambda: listed("utf-8-sig"),
    "utf-16 list": lambda: listed("utf-16"),
    "json": lambda: polygraphy_json("utf-8"),
    "utf-16 json": lambda: polygraphy_json("utf-16"),
    "script": script,
    "tensor": lambda: Tensor(DATA),
    "pairs": lambda: [[Tensor(DATA[i : i + 3]), Tensor(np.arange(3))] for i in (0, 3, 6)],
    "dict pairs": lambda: (({"x": row}, 0) for row in DATA),
    "nested lists": lambda: DATA.tolist(),
    "reader": Reader,
    "generator function": lambda: reused_buffer,
}


@pytest.mark.parametrize("model", BATCHED, ids=str)
@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_runs(kind, model):
    with load(DATA, model) as wanted, load(SOURCES[kind](), model) as got:
        assert (got.digest, got.count) == (wanted.digest, 7)
        for a, b in zip(got, wanted, strict=True):
            assert a["x"].dtype == np.float32 and a["x"].flags.c_contiguous
            np.testing.assert_array_equal(a["x"], b["x"])
        assert set(rows(feed["x"] for feed in got)) == set(rows([DATA]))


def test_a_short_batch_is_filled_with_samples_that_are_in_no_other_run():
    samples = load(DATA, spec((4, 3, 4, 5)))
    assert (len(samples), samples.rows_per_run) == (2, 4)
    assert samples.shapes == {"x": {(4, 3, 4, 5): 2}}
    first, second = (set(rows([feed["x"]])) for feed in samples)
    assert first | second == set(rows([DATA])) and not first & second


def test_duplicates_are_adjacent_and_point_at_the_first():
    samples = load(DATA[[0, 1, 0, 2, 1, 0]], BATCHED[0])
    contents = [feed["x"].tobytes() for feed in samples]
    assert [samples.first_of(i) for i in range(6)] == list(map(contents.index, contents))
    assert len(list(itertools.groupby(contents))) == samples.distinct == 3


def test_one_changed_value_changes_the_digest():
    changed = DATA.copy()
    changed[6, 2, 3, 4] += 1e-3
    assert load(changed, BATCHED[0]).digest != load(DATA, BATCHED[0]).digest


def test_samples_keeps_the_first_and_pulls_no_more():
    counter = itertools.count()
    samples = load((np.full((2, 4), n) for n in counter), spec(("n", 4)), samples=5)
    assert sorted(feed["x"][0, 0] for feed in samples) == [0, 0, 1, 1, 2]
    assert next(counter) == 3


def test_a_leading_axis_that_may_not_be_a_batch_stays_in_order():
    pictures = noise(5, 3, 4, 4)
    samples = load(pictures.reshape(15, 4, 4), spec((3, 4, 4)))
    assert rows([[feed["x"] for feed in samples]]) == rows([pictures])


@pytest.mark.parametrize(
    ("inputs", "given", "options", "fed", "runs"),
    [
        ([(2, 4), ()], [(16, 4), (8,)], {}, [(2, 4), ()], 8),
        ([(2, 4), ()], [(16, 4), (8, 1)], {}, [(2, 4), ()], 8),
        ([(2, 4), ()], [(2, 4), (1,)], {}, [(2, 4), ()], 1),
        ([(2, 4), ()], [(15, 4), (8,)], {}, [(2, 4), ()], 7),
        ([("n", 4), ()], [(6, 4), ()], {}, [(1, 4), ()], 6),
        ([("n", 4), ("n",)], [(6, 4), (6,)], {}, [(1, 4), (1,)], 6),
        ([("n", 4), (2, 4)], [(6, 4), (6, 4)], {}, [(2, 4), (2, 4)], 3),
        ([("n", 4), (3,)], [(6, 4), (6, 3)], {}, [(1, 4), (3,)], 6),
        ([("n", "t")], [(6, 9)], {"shapes": "a:3x128"}, [(3, 9)], 2),
        ([("images", 4), ("texts", 2)], [(6, 4), (3, 2)], {}, [(6, 4), (3, 2)], 1),
        ([("n", 4), ("n", "n")], [(5, 4), (5, 5)], {}, [(5, 4), (5, 5)], 1),
        ([("n", 4), (2, "edges")], [(5, 4), (2, 9)], {}, [(5, 4), (2, 9)], 1),
        ([("time", "batch", 4)], [(9, 1, 4)], {}, [(9, 1, 4)], 1),
        ([("length",)], [(100,)], {}, [(100,)], 1),
        ([("length",)], [(3, 100)], {}, [(100,)], 3),
        ([("n", "past", 4)], [(3, 0, 4)], {}, [(1, 0, 4)], 3),
        ([(1, 4), ("boxes", 4)], [(1, 4), (0, 4)], {}, [(1, 4), (0, 4)], 1),
        ([None], [(3, 4)], {}, [(1, 4)], 3),
    ],
)
def test_cutting(inputs, given, options, fed, runs):
    feed = {name: noise(*shape) for name, shape in zip("ab", given, strict=False)}
    samples = load(saved("a.npz", np.savez, **feed), *map(spec, inputs, "ab"), **options)
    assert [[array.shape for array in run.values()] for run in samples] == [fed] * runs


def test_inputs_stay_paired_and_shapes_may_differ():
    feeds = [{"a": np.full((2, n), n), "b": np.full((2, 1), -n)} for n in (3, 5, 3)]
    samples = load(feeds, spec(("n", "t"), "a", "int32"), spec(("n", 1), "b"))
    assert samples.shapes["a"] == {(1, 3): 4, (1, 5): 2}
    assert all(feed["a"][0, 0] == -feed["b"][0, 0] == feed["a"].shape[1] for feed in samples)


def test_infinities_are_ordinary():
    assert load(np.array([[-np.inf, 1.0]]), spec((1, 2)))[0]["x"].tolist() == [[-np.inf, 1]]


def test_raw_pixels_and_unused_keys_get_warnings(caplog):
    assert load(DATA, BATCHED[0]).warnings == ()
    (raw,) = load({"x": np.full_like(DATA, 255), "label": 1}, BATCHED[0]).warnings
    assert "'label'" in caplog.text and "0 to 255" in raw


@pytest.mark.parametrize(
    ("source", "model", "words"),
    [
        (noise(2, 4, 5, 3), BATCHED[0], r"'x' wants float32 \[1, 3, 4, 5\].*channels last"),
        (noise(2, 3, 4, 5), spec((1, 4, 5, 3)), "data looks channels first"),
        (noise(2, 4, 5), spec((1, 1, 4, 5)), r"expand_dims\(data, 1\)"),
        (noise(2, 3, 4, 6), BATCHED[0], "Axis 3 must be 5, not 6"),
        (noise(4, 5), BATCHED[0], "batch dimension"),
        (noise(8, 2), spec(()), "scalar"),
        ({"imgae": DATA}, spec((1, 3, 4, 5), "image"), "'imgae' a misspelling"),
        (np.array([[0.0], [np.nan]]), spec((1, 1)), "sample 1.*'x' contains NaN"),
        (np.array([[0.5]]), spec((1, 1), dtype="int64"), "0.5, which int64 cannot hold"),
        (np.array([[2**40]]), spec((1, 1), dtype="int32"), "int32 cannot hold"),
        (np.array([[-1]]), spec((1, 1), dtype="uint8"), "uint8 cannot hold"),
        (np.array([[1e9]]), spec((1, 1), dtype="float16"), "float16 cannot hold"),
        (np.array([["a"]]), spec((1, 1)), "real numbers"),
        (DATA[:0], BATCHED[0], "no samples for 'x'"),
        ([], BATCHED[0], "no samples"),
        (3, BATCHED[0], "not samples"),
        ("nowhere.npz", BATCHED[0], "'nowhere.npz' does not exist"),
        ("", BATCHED[0], "does not exist"),
        ("synthetic", BATCHED[0], "real samples"),
        (np.zeros((10**9, 0)), spec(("n", 0)), "limit"),
        (np.broadcast_to(0, (1, 10**10)), spec(("n", "t")), "limit"),
    ],
)
def test_mismatches_are_explained(source, model, words):
    with pytest.raises(InputError, match=words):
        load(source, model)


def test_several_inputs_need_names_and_equal_counts():
    inputs = spec((1, 4), "a"), spec((1, 4), "b")
    with pytest.raises(InputError, match=r"different numbers.*\[8, 4\].*\[6, 4\]"):
        load({"a": noise(8, 4), "b": noise(6, 4)}, *inputs)
    with pytest.raises(InputError, match="2 inputs"):
        load(noise(8, 4), *inputs)


def test_image_flags_are_not_ignored_on_arrays():
    with pytest.raises(InputError, match="--mean applies to image files"):
        load(DATA, BATCHED[0], mean=0.5)


def as_bytes(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def torch_archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02N.")
    return file.getvalue()


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


BAD_FILES = [
    ("a.npy", b"", "empty"),
    ("a.npy", as_bytes(np.save, DATA)[:-9], "truncated"),
    ("a.npy", as_bytes(np.save, DATA).replace(b"descr", b"d(scr"), "damaged"),
    ("a.npz", as_bytes(np.savez, x=DATA)[:-30], "damaged"),
    ("a.npz", flipped(as_bytes(np.savez, x=DATA)), "damaged"),
    ("a.npz", flipped(as_bytes(np.savez_compressed, x=DATA)), "damaged"),
    ("a.npy", as_bytes(np.save, np.array([{}])), "never unpickled"),
    ("a.pt", torch_archive(), "never loaded"),
    ("a.json", b'[{"x": {"tensor": "", "polygraphy_class": "Tensor"}}]', "never loaded"),
    ("a.json", b'[{"x": {"array": "AAAA", "polygraphy_class": "ndarray"}}]', "damaged"),
    ("a.json", b'[\n{"x": 1},]', "line 2.*trailing comma"),
    ("a.json", b"// inputs\n[]", "no comments"),
    ("a.json", b"", "empty"),
    ("a.json", b"[" * 100_000, "not a list of feeds"),
    ("a.txt", b"\nmissing.png\n", "line 2.*'missing.png'"),
    ("a.txt", b"TRT-8601-EntropyCalibration2\nx: 0\n", "holds scales"),
    ("a.py", b"x = 1", "no load_data"),
    ("a.py", b"def load_data():\n    yield 1 / 0", "ZeroDivisionError.*line 2"),
    ("a.py", b"raise SystemExit", "SystemExit"),
    ("a.csv", b"1,2", "not a kind of data"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_bad_files_are_named(name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        load(name, BATCHED[0])


def test_a_file_that_changes_between_passes_is_noticed():
    samples = load(saved("a.npy", np.save, DATA), BATCHED[0])
    saved("a.npy", np.save, noise(9, 3, 4, 5))
    with pytest.raises(InputError, match="changed"):
        samples[0]


def test_threads_read_at_once():
    samples = load(noise(50, 1000), spec(("n", 1000)))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(samples.__getitem__, list(range(50)) * 4))
    assert [f["x"].tobytes() for f in found] == [f["x"].tobytes() for f in samples] * 4


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_file(save, order):
    saved("a.npz", save, x=np.zeros((200, 25_000), np.float32, order))
    tracemalloc.start()
    try:
        assert sum(1 for _ in load("a.npz", spec((1, 25_000)))) == 200
        assert tracemalloc.get_traced_memory()[1] < 3e6  # of 20 MB
    finally:
        tracemalloc.stop()


def test_synthetic_samples_are_seeded_and_valid():
    names = ("input_ids", "attention_mask", "position_ids")
    inputs = [spec(("n", "t"), name, "int64") for name in names] + [spec((), "time")]
    samples, again = (synthetic_samples(inputs, dict.fromkeys(names, (2, 6))) for _ in range(2))
    assert len(samples) == 2 and samples.digest == again.digest
    feed = samples[0]
    assert set(feed["input_ids"].flat) == {0, 1} and feed["attention_mask"].all()
    assert feed["position_ids"].tolist() == [list(range(6))] * 2
    assert feed["time"].shape == () and feed["time"] > 0
