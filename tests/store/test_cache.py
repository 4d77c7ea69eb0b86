"""A cache that loses nothing."""

import gzip
import json
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import trtq
from trtq.commands.cache import run_cache_list, run_cache_prune, run_cache_use
from trtq.graph.source import open_model
from trtq.store.cache import read_entry
from trtq.store.current_entry import find_current, keep_entry
from trtq.store.plan_file import read_plan
from trtq.system.progress import collected_warnings

STORED = Path(__file__).parents[1] / "stored"
OLD_NAME = "b0fbcdc40fa2c40f27a3.json.gz"
ENTRY = read_entry(STORED / "format2" / OLD_NAME)


@pytest.fixture(autouse=True)
def model(own_folder):
    shutil.copy(STORED / "format1/branched.onnx", "net.onnx")


def keep(data, model="net.onnx", cache_dir=None, **changes):
    """Store the entry of a run on `data`, and return its file and the warnings."""
    origin = replace(ENTRY.origin, digest=os.path.basename(data), description=data)
    with collected_warnings() as warnings:
        path = keep_entry(open_model(model), cache_dir, replace(ENTRY, origin=origin, **changes))
    return path, warnings


def current(model="net.onnx", cache_dir=None):
    """The data behind the entry that a build would use, and the warnings."""
    with collected_warnings() as warnings:
        found = find_current(open_model(model), cache_dir)
    return found and found.entry.origin.description, warnings


def listed(model=None):
    return sorted((each.data, each.current) for each in run_cache_list(model))


def id_of(data, model="net.onnx"):
    return next(each.id for each in run_cache_list(model) if each.data == data)


def snapshot():
    return {path: path.read_bytes() for path in Path("calib_cache").iterdir()}


def rewrite(path, **keys):
    data = json.loads(gzip.decompress(path.read_bytes()))
    path.write_bytes(gzip.compress(json.dumps(data | keys).encode()))


def export_again(path="net.onnx"):
    model = onnx.load("net.onnx")
    onnx.helper.set_model_props(model, {"date": "2026-03-01"})
    onnx.save(model, path)


@pytest.mark.parametrize("cache_dir", [None, Path("my cache")])
def test_the_last_run_is_current_and_says_how_to_go_back(cache_dir):
    assert keep("good", cache_dir=cache_dir)[1] == []
    (warning,) = keep("trial", cache_dir=cache_dir)[1]
    assert current(cache_dir=cache_dir) == ("trial", []) and "'good'" in warning
    *command, model, id = shlex.split(warning.partition("To go back: ")[2])[:5]
    assert command == ["trtq", "cache", "use"]
    assert warning.endswith(id if cache_dir is None else "--cache-dir 'my cache'")
    assert run_cache_use(model, id, cache_dir).data == "good"
    for age, path in enumerate(Path(cache_dir or "calib_cache").iterdir()):
        os.utime(path, (age, age))
    assert current(cache_dir=cache_dir) == ("good", [])


def test_a_rerun_replaces_nothing_and_says_nothing():
    path, _ = keep("data")
    before = snapshot()
    export_again()
    assert keep("data") == (path, []) and snapshot() == before
    assert keep("more/data")[1] == [] and listed() == [("more/data", True)]


def test_an_entry_has_the_models_name_and_is_found_by_content():
    options = {"max_shapes": {"x": [8, 16, 8, 8]}, "dims": ["batch=1:4:8"]}
    path, _ = keep("data", shape_options=options, warnings=("few samples",))
    assert path.name.startswith("net-") and os.listdir("calib_cache") == [path.name]
    Path("moved").mkdir()
    export_again("moved/other.onnx")
    shutil.move("calib_cache", "moved")
    entry = find_current(open_model("moved/other.onnx"), None).entry
    assert (entry.shape_options, entry.warnings) == (options, ("few samples",))
    assert run_cache_list("moved/other.onnx")[0].model == "net.onnx"


def test_other_shape_options_are_another_entry():
    keep("data", shape_options={"dims": ("batch=1:4:8",)})
    assert keep("data", shape_options={"dims": ("batch=1:4:8",)})[1] == []
    assert "To go back" in keep("data")[1][0]


@pytest.mark.parametrize("name", ["a\nb: *?.onnx", ".hidden.onnx", "größe" * 30 + ".onnx"])
def test_any_name_of_a_model_makes_a_plain_file_name(name):
    os.rename("net.onnx", name)
    path, _ = keep("data", name)
    assert not set(path.name) & set("\n:*? ") and not path.name.startswith(".")
    assert current(name) == ("data", [])


def test_prune_leaves_each_models_current_entry():
    model = onnx.load("net.onnx")
    model.graph.node[0].name = "renamed"
    onnx.save(model, "other.onnx")
    for data in "a", "b", "c":
        last, _ = keep(data)
        other, _ = keep(data.upper(), "other.onnx")
    Path("calib_cache/notes.txt").touch()
    assert sorted(each.data for each in run_cache_prune("net.onnx")) == ["a", "b"]
    assert listed() == [("A", False), ("B", False), ("C", True), ("c", True)]
    run_cache_prune()
    assert set(snapshot()) == {last, other, Path("calib_cache/notes.txt")}


def test_use_names_the_ids_that_there_are():
    with pytest.raises(trtq.InputError, match="no entry for net"):
        run_cache_use("net.onnx", "abc")
    keep("data")
    with pytest.raises(trtq.InputError, match=f"no entry 'zzz'.*{id_of('data')}"):
        run_cache_use("net.onnx", "zzz")
    assert run_cache_use("net.onnx", id_of("data")[:3].upper()).current


def test_a_damaged_entry_cannot_be_made_current():
    path, _ = keep("data")
    id = id_of("data")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(trtq.InputError, match=r"damaged.*cannot be made current"):
        run_cache_use("net.onnx", id)


@pytest.mark.parametrize("folder", ["format1", "format2"])
def test_an_earlier_releases_entry_is_found_kept_and_restored(folder):
    old = Path("calib_cache", OLD_NAME)
    old.parent.mkdir()
    shutil.copy(STORED / folder / OLD_NAME, old)
    data, warnings = current()
    assert (data, warnings, os.listdir("calib_cache")) == (ENTRY.origin.description, [], [OLD_NAME])
    assert "To go back" in keep("trial")[1][0]
    assert listed() == sorted([(data, False), ("trial", True)])
    export_again()
    run_cache_use("net.onnx", id_of(data))
    assert current() == (data, [])
    assert [each.data for each in run_cache_prune()] == ["trial"]
    assert old.read_bytes() == (STORED / folder / OLD_NAME).read_bytes()
    last, _ = keep("last")
    run_cache_prune()
    assert list(snapshot()) == [last]


@pytest.mark.parametrize(
    "keys", [{"format": 99}, {"trtq_version": "99.0.0", "settings": {"format": "fp4"}}]
)
def test_a_newer_entry_is_called_that_and_never_overwritten_or_pruned(keys):
    path, _ = keep("data")
    rewrite(path, **keys)
    newer = path.read_bytes()
    data, (warning,) = current()
    assert data is None and "from a newer trtq" in warning and "damaged" not in warning
    with pytest.raises(trtq.InputError, match="from a newer trtq"):
        run_cache_use("net.onnx", run_cache_list()[0].id)
    assert keep("data")[0] != path and current() == ("data", [])
    assert run_cache_prune() == [] and path.read_bytes() == newer
    assert [each.problem for each in run_cache_list()] == [None, "from a newer trtq"]


def test_a_newer_entry_that_can_be_read_is_used_and_stays():
    path, _ = keep("data")
    rewrite(path, trtq_version="99.0.0")
    assert current() == ("data", [])
    keep("data")
    assert run_cache_prune() == [] and path.exists()


def test_a_damaged_entry_does_not_bring_back_the_one_that_it_replaced():
    keep("trial")
    keep("good")[0].write_bytes(b"")
    data, (damaged, others) = current()
    assert data is None and "damaged" in damaged and id_of("trial") in others
    assert run_cache_prune() == []
    keep("good")
    assert current() == ("good", [])


def test_the_copy_beside_the_model_follows_or_is_named():
    os.renames("net.onnx", "models/net.onnx")
    model, beside = "models/net.onnx", Path("models/calib_cache")
    keep("old", model, beside)
    (warning,) = keep("new", model)[1]
    assert "models/calib_cache" in warning and current(model, beside) == ("new", [])
    run_cache_use(model, id_of("old", model))
    assert current(model) == current(model, beside) == ("old", [])

    assert "models/calib_cache" in keep("trial", model, Path("elsewhere"))[1][0]
    keep("newest", model, beside)
    data, (warning,) = current(model)
    assert data == "old" and "'newest'" in warning and "models/calib_cache" in warning


def test_a_folder_that_cannot_be_read_or_written_is_named(monkeypatch):
    os.renames("net.onnx", "models/net.onnx")
    keep("old", "models/net.onnx", Path("models/calib_cache"))
    listdir = os.listdir

    def refuse(folder):  # root may read any folder, so permissions would not do
        if "models" in str(folder):
            raise PermissionError(13, "Permission denied")
        return listdir(folder)

    monkeypatch.setattr("trtq.store.cache_folder.os.listdir", refuse)
    assert "models/calib_cache: Permission denied" in current("models/net.onnx")[1][0]
    assert "not brought up to date" in keep("new", "models/net.onnx")[1][0]
    with pytest.raises(trtq.InputError, match="Permission denied"):
        run_cache_list("models/net.onnx")


def test_runs_at_the_same_time_leave_every_entry_and_one_current():
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(keep, "abcdef"))
    assert [data for data, _ in listed()] == list("abcdef")
    assert sorted(len(warnings) for _, warnings in results) == [0, 1, 1, 1, 1, 1]
    assert current()[1] == []


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *who, *words], check=True, capture_output=True)


def commit(branch, start, change):
    git("checkout", "-b", branch, *start)
    change()
    git("add", "-A")
    git("commit", "--allow-empty", "-m", branch)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("other", "entries", "is_decided"),
    [
        (lambda: None, ["base", "left"], True),
        (lambda: keep("left"), ["base", "left"], True),
        (lambda: keep("right"), ["base", "left", "right"], False),
        (lambda: (keep("right"), run_cache_prune()), ["left", "right"], False),
    ],
)
def test_branches_merge_without_a_conflict_or_a_loss(other, entries, is_decided):
    git("init")
    commit("base", [], lambda: keep("base"))
    commit("left", ["base"], lambda: keep("left"))
    commit("right", ["base"], other)
    git("merge", "--no-edit", "left")
    assert [data for data, _ in listed()] == entries
    data, warnings = current()
    assert data != "base" and [each for each, is_current in listed() if is_current] == [data]
    assert ["trtq cache use" in each for each in warnings] == ([] if is_decided else [True])
    run_cache_prune()
    assert [data for data, _ in listed()] == [each for each in entries if each != "base"]
    run_cache_use("net.onnx", id_of("left"))
    assert current() == ("left", [])


def test_stored_files_that_hold_a_content_digest_serve_another_export():
    """They fail if the digest, the entry's checksum or the names of the files ever change."""
    export_again()
    folder, source = STORED / "by_content", open_model("net.onnx")
    assert current(cache_dir=folder) == ("good", [])
    assert [each.data for each in run_cache_list("net.onnx", folder)] == ["good", "trial"]
    plan = read_plan(folder / "branched.plan.json", source)
    assert plan.model == source.digest and plan.numerics == ENTRY.plan.numerics
