from pathlib import Path

import pytest

import trtq
from tests.nets import small_cnn
from trtq.cli.main import main
from trtq.store.config_file import read_config, with_config

SHARED = """\
# größe
calib = "../calib.npz"
int8 = true
exclude = ["second"]
min-sqnr = 20
cache_dir = "cache"
output = "out.engine"
workspace = "1G"

[quantize]
output = "q.onnx"
save-plan = "plan.json"
"""


def write(text, encoding="utf-8"):
    Path("conf").mkdir(exist_ok=True)
    Path("conf/trtq.toml").write_bytes(text.encode(encoding))
    return Path("conf/trtq.toml")


def in_int8(report):
    return [layer.name for layer in report.layers if layer.precision == "int8"]


def test_one_file_serves_every_command_from_any_folder():
    small_cnn()
    config = write(SHARED)
    assert trtq.calibrate("model.onnx", config=config).output.startswith("conf/cache/")
    quantized = trtq.quantize("model.onnx", config=config, min_sqnr=22)
    assert (quantized.output, quantized.accuracy.min_sqnr_db) == ("conf/q.onnx", 22)
    assert in_int8(quantized) == ["first", "third"] and Path("conf/plan.json").exists()
    built = trtq.build(
        "model.onnx", options=trtq.BuildOptions(config=config, int8=True, exclude="first")
    )
    assert (built.output, in_int8(built)) == ("conf/out.engine", ["second", "third"])
    assert built.accuracy.min_sqnr_db == 20
    assert main(["build", "model.onnx", f"--config={config}", "--fp16", "-o", "half.engine"]) == 0
    assert '"precision": "fp16"' in Path("half.engine.json").read_text().partition('"engine"')[2]
    compared = trtq.compare("model.onnx", "conf/q.onnx", data="calib.npz", config=config)
    assert compared.accuracy.sqnr_db > 22


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(encoding):
    plain = read_config(write(SHARED), "build")
    assert read_config(write(SHARED.replace("\n", "\r\n"), encoding), "build") == plain
    assert (plain["workspace"], plain["calib"]) == (1024, Path("conf/../calib.npz"))


def test_values_are_written_as_flags_or_as_toml():
    found = read_config(
        write(
            'calib = "synthetic"\nmetric = "top1"\npixel-scale = "1/4"\nmean = [1, 2.5]\n'
            'noCudaGraph = true\nreport = ["a.json", "/b.html"]\nmax-shapes = {x = [2, 3]}\n'
            'dims = [{batch = [1, 2, 4]}, "batch=8"]\ntriton-version = 3\n'
            '[[profile]]\nmin-shapes = "x:1x3"\n'
        ),
        "build",
    )
    assert found.pop("profile")[0].min_shapes == {"x": (1, 3)}
    assert found == {
        "calib": "synthetic",
        "metric": "top1",
        "pixel_scale": 0.25,
        "mean": (1, 2.5),
        "cuda_graph": False,
        "report": (Path("conf/a.json"), Path("/b.html")),
        "max_shapes": {"x": (2, 3)},
        "dims": ({"batch": (1, 2, 4)}, {"batch": (8, 8, 8)}),
        "triton_version": 3,
    }


@pytest.mark.parametrize(
    ("text", "given", "left"),
    [
        ("min-sqnr = 20\nsamples = 4", {"fast": True}, {"samples"}),
        ("min-sqnr = 20", {"fast": False}, {"min_sqnr"}),
        ("fast = true", {"min_sqnr": 20}, set()),
        ('dims = "n=1:2:4"', {"shapes": "x:1"}, set()),
        ('min-shapes = "x:1"', {"max_shapes": "x:4"}, {"min_shapes"}),
        ('int8 = true\nexclude = "a"\nmin-sqnr = 9', {"fp16": True}, {"min_sqnr"}),
        ('int8 = true\nimplicit = true\nexclude = "a"', {"fp8": True}, {"exclude"}),
        ("int4 = true\nblock-size = 128", {"int8": True}, set()),
        ("int4 = true\nblock-size = 128", {"fp16": True}, set()),
        ("fp8 = true\nblock-size = 128", {"int4": True}, {"block_size"}),
        ('fp8 = true\nfp16 = true\nexclude = "a"', {}, {"fp8", "fp16", "exclude"}),
        ("int8 = true\n[build]\nfp8 = true", {}, {"fp8"}),
        ("int8 = true\n[build]\nfp16 = true", {}, {"int8", "fp16"}),
    ],
)
def test_a_flag_overrules_what_it_would_contradict(text, given, left):
    assert set(with_config(write(text), "build", given)) == left | set(given)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("min-sqr = 20", "Did you mean 'min-sqnr'"),
        ("[quantize]\nfp16 = true", "unknown option 'fp16' in [quantize]"),
        ("[biuld]\nint8 = true", "unknown option 'biuld'"),
        ('min-sqnr = "20"', "must be a number"),
        ("min-sqnr = nan", "must be a number"),
        ("samples = true", "not true or false"),
        ("samples = 99999999999999999999999", "must be a whole number"),
        ("fast = 1", "true or false"),
        ("exclude = [1]", "text in quotes"),
        ("calib = 2024-01-01", "text in quotes"),
        ('calib = "a\\u0000b"', "must be a path"),
        ('cache-dir = ["a", "b"]', "must be a path"),
        ("mean = {r = 1}", "one number"),
        ("dims = 4", "not understood"),
        ("size = [[1]]", "not understood"),
        ("workspace = 'much'", "not a size"),
        ("min_sqnr = 1\nmin-sqnr = 2", "given twice"),
        ("config = 'other.toml'", "command line"),
        ("fast = true\nfast = false\n", "line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_exit_2_and_names_the_file(text, words, capsys):
    assert main(["quantize", "model.onnx", "--config", str(write(text))]) == 2
    said = capsys.readouterr().err
    assert words in said and "conf/trtq.toml" in said


def test_what_is_no_config_is_refused():
    for path, words in ((small_cnn(), "TOML"), ("nowhere.toml", "cannot read"), (".", "read")):
        with pytest.raises(trtq.InputError, match=words):
            trtq.quantize("model.onnx", config=path)
