import fnmatch
import json
import shutil
from pathlib import Path

import onnx
import pytest

import trtq
from tests.nets import small_cnn
from tests.token_models import save_encoder, save_tokenizer, sentences
from trtq.errors import InputError
from trtq.graph.source import open_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folders under remote/, and keeps what is fetched under copies/."""
    client = pytest.importorskip("huggingface_hub")

    def list_repo_files(repository, revision):
        root = tmp_path / "remote" / repository
        if not root.is_dir():
            raise OSError("404 Repository Not Found")
        return [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]

    def snapshot_download(repository, revision, allow_patterns):
        copy = tmp_path / "copies" / repository
        for name in list_repo_files(repository, revision):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(tmp_path / "remote" / repository / name, copy / name)
        return copy

    monkeypatch.setattr(client, "list_repo_files", list_repo_files)
    monkeypatch.setattr(client, "snapshot_download", snapshot_download)


def test_a_folder_stands_for_its_one_model_whatever_trtq_wrote_there():
    save_encoder("m/net.onnx"), save_encoder("m/net.int8.onnx")
    assert open_model("m").path == Path("m/net.onnx")
    save_encoder("m/other.onnx")
    with pytest.raises(InputError, match=r"2 ONNX models: net\.onnx, other\.onnx"):
        open_model("m")


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        (
            "config.json",
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "optimum-cli export onnx --model m .*--task text-generation-with-past",
        ),
        ("config.json", {"pretrained_cfg": {}}, "timm .*--task image-classification"),
        ("best.pt", {}, "yolo export model=m/best.pt format=onnx"),
        ("saved_model.pb", {}, "tf2onnx.convert --saved-model m"),
        ("config.json", [], "torch.onnx.export"),
    ],
)
def test_a_folder_with_no_model_gets_its_export_command(name, content, command):
    Path("m").mkdir()
    Path("m", name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=command):
        open_model("m")


def test_a_hub_model_comes_with_its_weights_and_its_tokenizer_and_no_code(hub):
    path = save_encoder("remote/org/net/onnx/model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    save_tokenizer("remote/org/net")
    Path("remote/org/net/modeling.py").touch()
    report = trtq.quantize("hf://org/net/onnx/model.onnx", calib=sentences(8), fast=True)
    assert (report.model, report.output) == ("hf://org/net/onnx/model.onnx", "net.int8.onnx")
    assert not list(Path("copies").rglob("*.py"))
    assert open_model("hf://org/net").name == report.model
    assert trtq.quantize(save_encoder(), calib=sentences(8), preprocess="org/net", fast=True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("hf://org/net/model.onnx", r"Give one of onnx/model\.onnx"),
        ("hf://org/torch", "optimum-cli export onnx --model org/torch"),
        ("hf://org/torch/model.onnx", "optimum-cli export onnx --model org/torch"),
        ("hf://org/none/model.onnx", "cannot fetch hf://org/none/model.onnx: 404"),
        ("hf://org", "Write hf://ORG/NAME/FILE.onnx"),
        ("org/net", "write hf://org/net"),
    ],
)
def test_an_address_that_leads_to_no_model(hub, given, words):
    save_encoder("remote/org/net/onnx/model.onnx")
    Path("remote/org/torch").mkdir()
    Path("remote/org/torch/config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match=words):
        open_model(given)


def test_two_folders_models_do_not_share_an_output():
    for seed, folder in enumerate(("encoder", "decoder")):
        Path(folder).mkdir()
        small_cnn(seed=seed).rename(f"{folder}/model.onnx")
        assert trtq.quantize(folder, calib="calib.npz").output == f"{folder}.int8.onnx"
    assert trtq.quantize("encoder/model.onnx").calibration.source == "cache"
