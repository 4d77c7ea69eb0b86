import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """trtq writes its outputs and its cache in the current folder, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
