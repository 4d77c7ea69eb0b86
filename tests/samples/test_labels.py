import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.token_models import save_encoder
from trtq.errors import InputError
from trtq.graph.signature import TensorSpec
from trtq.graph.source import open_model
from trtq.options import DataOptions
from trtq.samples.labels import class_names_of, read_labels
from trtq.samples.loading import open_samples

FILES = ("cat/0.png", "cat/1.png", "big dog/1.png", "emu/my 2.png")
NAMES = {0: "emu", 1: "Big_Dog", 2: "cat, house cat"}


def load(files=FILES, **options):
    for index, name in enumerate(files):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), index).save(f"d/{name}")
    spec = TensorSpec("x", np.dtype(np.uint8), (3, 1, 2, 2))
    return open_samples("d", [spec], DataOptions(**options))


def by_file(samples, in_run):
    """In the order of FILES, by the pixel that each was given."""
    found = {}
    for run, feed in enumerate(samples):
        rows = zip(feed["x"], in_run(run), samples.files_in(run), strict=True)
        for image, label, file in rows:
            assert file or label is None
            found |= {int(image.max()): label} if file else {}
    return [found[index] for index in sorted(found)]


def classes(text, names=None, encoding="utf-8", **options):
    Path("l.csv").write_bytes(text.encode(encoding))
    samples = load(**options)
    return by_file(samples, read_labels(Path("l.csv"), samples, names).classes_in)


ROWS = "cat/0.png,2\ncat/1.png,2\nbig dog/1.png,1\nemu/my 2.png,0\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.replace("\n", "\r\n\r\n"),
        "Labels of the test set\n\nfile;label\n" + ROWS.replace(",", ";") + ";\n",
        "Bild,Klasse\n" + ROWS.replace("/", "\\"),
        "sep=;\n" + ROWS.replace(",", ";").replace("\n", ",0\n"),
        ROWS.replace(",", " "),
        ROWS.replace(".png", "").replace(",", "\t") + "other/9\t1\n",
        'n,Label,File name\n1,2,"cat/0.png"\n2,2,/old/cat/1.png\n3,1,big dog/1.png\n4,0,my 2.png',
        "cat/0.png house cat\ncat/1.png cat\nbig dog/1.png big dog\nmy 2.png EMU\n",
        "1\n2\n2\n0\n",
        "1.0e+00\n2.0e+00\n2.0e+00\n0.0e+00\n",
        ROWS.replace(" ", "\xa0") + "Total,5\n",
        "Truth\n1\n2\n2\n0\n",
        "label\nbig dog\ncat\ncat\nemu\n",
    ],
)
def test_classes_as_people_save_them(text, encoding):
    assert classes(text, NAMES, encoding) == [2, 2, 1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROWS + "\ncat/0.png,1\n", r"l\.csv, line 6: .* has another label at l\.csv, line 1"),
        (ROWS.replace(",1", ",7"), "line 3: 7 is no class"),
        (ROWS.replace(",1", ",1.5"), "line 3: '1.5' is no whole number"),
        (ROWS.replace(",1", ","), "line 3: there is no class"),
        ("0.png,cat\n1.png,cat\n", r"line 2: '1\.png' could be"),
        ("0.png,cat\nmy 2.png,owl\n", "line 2: the model has no class called 'owl'"),
        ("file,label\nx.png,1\n", "names none of the samples"),
        ("1\n2\n0\n", "has 3 classes, and d has 4 samples"),
        ("\n", "holds no labels"),
    ],
)
def test_a_doubt_is_an_error_with_its_line(text, cause):
    with pytest.raises(InputError, match=cause):
        classes(text, NAMES)


def test_a_sample_with_no_label_is_told(caplog):
    assert classes("0.png,1\n") == [1, None, None, None]
    assert "3 of 4 samples have no label" in caplog.text


def test_a_list_holds_when_samples_are_left_out():
    assert classes("1\n2\n2\n0\n", samples=2) == [1, 0]
    np.save("l.npy", [1, 2, 2, 0])
    digests = {read_labels(Path(x), load(samples=2), None).digest for x in ("l.npy", "l.csv")}
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("files", "names", "options", "wanted"),
    [
        (FILES, NAMES, {}, [2, 2, 1, 0]),
        (FILES, None, {}, [1, 1, 0, 2]),
        (FILES, None, {"samples": 2}, [0, 2]),
        (("10/a.png", "2/a.png"), None, {}, [10, 2]),
        (("n02/images/a.png", "n01/images/a.png"), {0: "tench", 1: "goldfish"}, {}, [1, 0]),
    ],
)
def test_folders(files, names, options, wanted):
    samples = load(files, **options)
    assert by_file(samples, read_labels("folders", samples, names).classes_in) == wanted


def test_folders_that_cannot_be_the_models_classes_are_refused():
    with pytest.raises(InputError, match="cannot be these 2 in sorted order"):
        read_labels("folders", load(("n01/a.png", "n02/a.png")), NAMES)
    with pytest.raises(InputError, match="subfolder of their class"):
        read_labels("folders", load(("a.png",)), None)


def test_coco():
    images = [{"id": 10 + n, "file_name": name} for n, name in enumerate(FILES)]
    box = {"id": 1, "image_id": 10, "category_id": 1, "bbox": [0, 0, 1, 1]}
    dataset = {"images": images, "annotations": [box], "categories": [{"id": 1}]}
    Path("c.json").write_text(json.dumps(dataset), "utf-16")
    samples = load()
    labels = read_labels(Path("c.json"), samples, None)
    assert by_file(samples, labels.image_ids_in) == [10, 11, 12, 13] and labels.dataset == dataset
    Path("c.json").write_text(json.dumps(dataset | {"annotations": [box | {"bbox": [1]}]}))
    with pytest.raises(InputError, match=r"c\.json is not in COCO's format.*annotations\[0\]"):
        read_labels(Path("c.json"), samples, None)


def test_the_models_own_names():
    assert class_names_of(open_model(save_encoder())) is None
    Path("config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    assert class_names_of(open_model("model.onnx")) == {0: "no", 1: "yes"}
