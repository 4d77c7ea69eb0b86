import gc
import os

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command line does, before NumPy loads


def pytest_collection_finish():
    """Or each full collection of garbage would go through thousands of tests."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """trtq writes its outputs and its cache in the current folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def one_process_for_a_build(request, monkeypatch):
    """Asking TensorRT-RTX's parser first doubles a tiny build's time, and the build asks again."""
    if not request.node.get_closest_marker("parses_first"):
        monkeypatch.setattr("trtq.engine.building.require_parsed", lambda *_: None)
